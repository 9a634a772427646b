"""Training time to a fixed held-out accuracy, beside TRL: `python -m bench.banking77`."""
