"""Faster layers for decoding and training on a CPU."""
