"""Which releases of each trainer the bridges take."""

import logging
import os
from functools import cache
from importlib import metadata

from pentagym.core.errors import InputError, installer
from pentagym.system.peers import same_release, table


def check_version(package: str, advice: str = "") -> None:
    """Refuse an unsupported release: a changed experimental hook can silently train wrongly."""
    peer, pinned = table().peers[package], table().pinned(package)
    wanted = peer.supported
    install = f"Run: {installer()} '{package}{wanted}'"
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"This needs {package}, which is not installed. {install}") from None
    if peer.supports(found):
        if not any(same_release(found, each) for each in pinned):
            _warn(
                f"{package} {found} is installed, and Pentagym is tested with {peer.version}. "
                "See `pentagym compat`."
            )
        return
    problem = f"Pentagym supports {package}{wanted}, and {found} is installed."
    if os.environ.get("PENTAGYM_ANY_VERSION") != "1":
        raise InputError(f"{problem} {advice}{install} (or try it with PENTAGYM_ANY_VERSION=1)")
    _warn(problem)


@cache
def _warn(problem: str) -> None:
    logging.getLogger("pentagym").warning("%s", problem)
