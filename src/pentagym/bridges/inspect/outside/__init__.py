"""Runs in Inspect's Python, which has no Pentagym. Start at `service`.

`pipes`, which these modules import as a sibling, is the verifiers bridge's file.
"""
