"""Logs as environments."""
