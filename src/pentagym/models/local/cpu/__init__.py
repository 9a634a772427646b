"""Faster layers for a CPU. Start with `llama` for training, and `decode` for sampling."""
