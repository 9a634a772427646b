"""Checks in other processes: `unit_tests` in a sandbox, and `workers` with a CPU limit."""
