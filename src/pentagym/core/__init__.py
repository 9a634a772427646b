"""The records and errors that every stage shares. Start with `messages`, `task` and `rollout`.

Nothing here reads files or the network.
"""
