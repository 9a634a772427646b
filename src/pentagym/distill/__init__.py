"""From logs to a smaller model, and a verdict on it. Start with `pipeline`."""
