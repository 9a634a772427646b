"""The second pass of an import: from a conversation's traces to a rollout. Start at `builder`."""
