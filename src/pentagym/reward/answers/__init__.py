"""Rewards that compare a reply with the task's answer. `text` has the simplest."""
