"""Messages, requests and replies as frameworks log them, whichever envelope they come in.

Each is brought to the nearest API dialect, and `core` reads that. Readers raise ValueError.
"""
