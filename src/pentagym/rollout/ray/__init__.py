"""Rollouts on Ray workers. Start with `executor`."""
