"""Rewards that use a model as the judge. Start with `rewards`."""
