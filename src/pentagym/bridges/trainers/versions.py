"""Which releases of each trainer the bridges take."""

import logging
import os
from functools import cache
from importlib import metadata

from pentagym.core.errors import InputError

SUPPORTED = {"trl": ">=1.15,<1.21", "unsloth": ">=2026.10.9", "verl": ">=0.9.1,<0.10"}


def check_version(package: str, advice: str = "") -> None:
    """The hooks are experimental, and a changed one may well train wrongly without an error."""
    wanted = SUPPORTED[package]
    install = f"Run: pip install '{package}{wanted}'"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"This needs {package}, which is not installed. {install}") from None
    from packaging.specifiers import SpecifierSet  # every one of the trainers depends on it

    if SpecifierSet(wanted).contains(found, prereleases=True):
        return
    problem = f"Pentagym supports {package}{wanted}, and {found} is installed."
    if os.environ.get("PENTAGYM_ANY_VERSION") != "1":
        raise InputError(f"{problem} {advice}{install} (or try it with PENTAGYM_ANY_VERSION=1)")
    _warn(problem)


@cache
def _warn(problem: str) -> None:
    logging.getLogger("pentagym").warning("%s", problem)
