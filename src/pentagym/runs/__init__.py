"""The run folder: writing it, reading it, and summarising what it holds."""
