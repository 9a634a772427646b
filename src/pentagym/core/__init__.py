"""The records and errors that every stage shares. Start with `messages`, `task` and `rollout`.

Nothing here uses the network, and only `media` reads a file.
"""
