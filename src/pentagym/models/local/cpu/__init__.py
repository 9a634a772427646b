"""Faster layers for a CPU. Start with `llama` for training, and `decode` for sampling.

In RL, `decode` keeps `activations`, from which `backward` takes the gradient.
"""
