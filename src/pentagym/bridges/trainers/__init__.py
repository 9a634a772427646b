"""Shared by the TRL, Unsloth and verl bridges. Start with `rollouts`. No trainer is imported."""
