"""What the log formats share: readers of the messages, requests, replies and spans in a row.

Start at `spans` for logs of single model calls, and at `messages` for whole conversations. Each
shape is converted to the nearest API dialect, which `core` then reads. Readers raise ValueError.
"""
