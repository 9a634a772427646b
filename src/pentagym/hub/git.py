"""Check out one commit of a repository. None of its code runs."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pentagym.core.errors import InputError
from pentagym.core.secrets import MASK
from pentagym.hub.sources import Repository
from pentagym.system.process import ProgramFailed, run

_LFS_POINTER = b"version https://git-lfs"


def check_out(source: Repository, folder: Path) -> str:
    """Clone the source into `folder`, and return the hash of its commit."""
    if not shutil.which("git"):
        raise InputError("Installing from a repository needs git, which is not installed.")
    try:
        _git("clone", "--quiet", "--no-checkout", "--origin=origin", "--", source.url, folder)
        commit = _resolve(source, folder)
        _git("-C", folder, "checkout", "--quiet", "--detach", commit)
        # The source's build runs in this folder, and has no need of the credentials.
        _git("-C", folder, "remote", "set-url", "origin", source.public_url)
        _git("-C", folder, "submodule", "--quiet", "update", "--init", "--recursive")
    except ProgramFailed as error:
        reason = _masked(error.last_lines(), source.url)
        raise InputError(f"Cannot fetch {source.public_url}:\n{reason}") from None
    _refuse_lfs_pointers(folder, source.subdirectory)
    return commit


def _git(*arguments: str | Path) -> str:
    at_terminal = sys.stdin and sys.stdin.isatty()
    # A relative core.hooksPath in the user's settings would find hooks in the checkout.
    command = ["git", "-c", "core.hooksPath=/dev/null", *arguments]
    env = {} if at_terminal else {"GIT_TERMINAL_PROMPT": "0"}
    return run(command, env=env).decode(errors="replace").strip()


def _resolve(source: Repository, folder: Path) -> str:
    wanted = source.revision or "HEAD"
    for name in (wanted, f"origin/{wanted}"):
        with suppress(ProgramFailed):
            return _git("-C", folder, "rev-parse", "--verify", f"{name}^{{commit}}")
    raise InputError(f"{source.public_url} has no branch, tag or commit {wanted}.")


def _masked(text: str, url: str) -> str:
    parts = urlsplit(url)
    user = None if parts.scheme == "ssh" else parts.username
    # Where there is no password, the user name is the token.
    for secret in filter(None, (parts.password or user, parts.query)):
        text = text.replace(secret, MASK).replace(unquote(secret), MASK)
    return text


def _refuse_lfs_pointers(folder: Path, inside: str) -> None:
    """Without git-lfs, large files arrive as pointer files, which would pass for the data."""
    stored = _git("-C", folder, "ls-files", "-z", "--", f":(attr:filter=lfs){inside}")
    for name in stored.split("\0"):
        file = folder / name
        if (
            file.is_file()
            and file.stat().st_size < 1024
            and file.read_bytes().startswith(_LFS_POINTER)
        ):
            raise InputError(
                f"{name} is stored in Git LFS. Install git-lfs, and run: git lfs install"
            )
