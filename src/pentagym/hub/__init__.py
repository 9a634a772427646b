"""Write, find and install environments.

Start at `scaffold` for `pentagym new`, `catalog` for `pentagym list`, and `add` for `pentagym add`.
"""
