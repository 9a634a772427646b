"""What a sandbox starts from."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Image:
    root: Path | None
    """Its unpacked files. None stands for this machine's programs."""
    workdir: str = "/"
    variables: dict[str, str] = field(default_factory=dict)
    user: str = ""
    entrypoint: list[str] = field(default_factory=list)
    copies: list[tuple[Path, str]] = field(default_factory=list)
    """Files and folders still to be put in it, each with its path there."""
