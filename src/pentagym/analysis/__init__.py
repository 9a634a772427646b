"""Checking an environment, and working with the results in a run folder."""
