"""Runs in Inspect's Python, which has no Pentagym. Start at `service`."""
