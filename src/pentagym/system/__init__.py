"""Plumbing that knows nothing about rollouts. Each module can be read on its own.

`threads` and `clock` run and time users' code, `process` and `install` run and install other
programs, `listener` serves HTTP, `files` and `readers` write and read, `progress` reports, and
`peers` holds the tested versions of other projects.
"""
