"""Rewards and checks that run in another process."""
