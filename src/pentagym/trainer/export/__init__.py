"""A trained model as a standalone folder."""
