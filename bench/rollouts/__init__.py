"""How fast rollouts are collected, and in how much memory: `python -m bench.rollouts`."""
