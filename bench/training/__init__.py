"""Whole GRPO steps, timed beside TRL's GRPOTrainer: `python -m bench.training`."""
