"""A trained model as a standalone folder. Start with `model`."""
