"""Rewards that compare a reply with the task's answer."""
