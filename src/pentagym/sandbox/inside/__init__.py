"""Programs that run inside a sandbox, on whichever Python 3.9 or later it has.

They are sent as source, so they import only each other and the standard library, and little of
that: every import is paid for at every start.
"""
