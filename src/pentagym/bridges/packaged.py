"""What exporting an environment to another framework reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Packaged:
    out: str
    tasks: int
    next: str
    """The other framework's command that runs it."""
