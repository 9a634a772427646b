"""Threads, clocks, files, sockets and subprocesses. Nothing here knows about rollouts."""
