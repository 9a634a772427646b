"""Read a repository's last commit, its history and its authors' organisations.

Everything comes from git's objects and never from the working tree. So no link is followed, and
no filter, hook or other program that the repository names is run.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pentagym.core.errors import InputError
from pentagym.system import process

MAX_FILE_BYTES = 1 << 20

_BATCH_SIZE = 200
_SECONDS = 600
# A partial clone would fetch what it lacks, through whatever command its own settings name.
_VARIABLES = {"GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1"}
_GIT = ("git", "--no-pager", "--no-replace-objects", "-c", "core.fsmonitor=false")
_LOG = ("log", "--no-show-signature", "--no-color", "--no-notes", "--encoding=UTF-8")

_UNKNOWN = "unknown"
_SHOWN = 5
_PERSONAL = re.compile(
    r"(gmail|googlemail|outlook|hotmail|live|yahoo|icloud|me|proton|protonmail|pm|qq|163|126"
    r"|foxmail|gmx|yandex|mail|fastmail|naver)\..*|github\.com|gitlab\.com"
    r"|.*\.(local|localdomain|internal|lan|invalid)"
)
_DOMAIN = re.compile(r"[a-z0-9-]+\.((ac|co|com|edu|gov|net|org)\.[a-z]{2}|[a-z]+)$")


class Commit(NamedTuple):
    author: str
    email: str
    is_root: bool
    paths: list[str]


class Repository:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give the path of a git checkout.")
        if self._line("rev-parse", "--show-prefix"):
            raise InputError(f"{folder} is inside a git repository, but is not its top folder.")
        if not self._line("rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--"):
            raise InputError(f"{folder} has no commits.")
        self.commit, _, self.date = self._line(*_LOG, "-1", "--format=%H %cs").partition(" ")
        self.shallow = self._line("rev-parse", "--is-shallow-repository") == "true"
        self.files = dict(self._files())
        """The object of each plain file, by its path."""

    def read(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Yield each file's content, unless it is over the limit or missing from this clone."""
        found = zip(paths, self._objects("--batch-check", paths).splitlines(), strict=True)
        sizes = [(path, int(row.split()[-1])) for path, row in found if b" blob " in row]
        sizes = [(path, size) for path, size in sizes if size <= MAX_FILE_BYTES]
        for start in range(0, len(sizes), _BATCH_SIZE):
            part, at = sizes[start : start + _BATCH_SIZE], 0
            stream = self._objects("--batch=", [path for path, _ in part])
            for path, size in part:  # each has a line break before and after
                yield path, stream[at + 1 : at + 1 + size]
                at += size + 2

    def commits(self, since: datetime) -> Iterator[Commit]:
        # Not --since, which stops at the first older commit, though dates can be out of order.
        dated = map(str.split, self._line("rev-list", "--timestamp", "HEAD", "--").splitlines())
        recent = "".join(f"{name}\n" for at, name in dated if int(at) >= since.timestamp())
        if not recent:
            return
        # No field and no path can be empty or hold a NUL, so two NULs start a commit.
        options = ["-z", "--no-merges", "--root", "--no-renames", "--name-only", "-O/dev/null"]
        options += ["--no-walk", "--stdin", "--format=%x00.%an%x00.%ae%x00.%P"]
        for entry in _text(b"\0" + self._git(*_LOG, *options, stdin=recent)).split("\0\0")[1:]:
            author, email, parents, *paths = entry.rstrip("\0").split("\0")
            paths[:1] = [path.removeprefix("\n") for path in paths[:1]]
            yield Commit(author[1:], email[1:], parents == ".", paths)

    def addresses(self) -> Iterator[tuple[str, str]]:
        """The name and address of every author and co-author there has been, newest first."""
        form = "--format=%an <%ae>%n%(trailers:key=Co-authored-by,valueonly,unfold)"
        for line in self._line(*_LOG, form, "HEAD", "--").split("\n"):
            name, _, email = line.rpartition(" <")
            yield name, email.removesuffix(">")

    def _files(self) -> Iterator[tuple[str, str]]:
        for entry in _text(self._git("ls-tree", "-rz", "--full-tree", self.commit)).split("\0"):
            about, _, path = entry.partition("\t")
            if about.startswith("100"):  # not a link or a submodule
                yield path, about.split()[2]

    def _objects(self, mode: str, paths: Sequence[str]) -> bytes:
        return self._git("cat-file", mode, stdin="".join(f"{self.files[p]}\n" for p in paths))

    def _line(self, *arguments: str) -> str:
        return _text(self._git(*arguments)).strip()

    def _git(self, *arguments: str, stdin: str = "") -> bytes:
        # Inside a git hook, variables such as GIT_DIR would point git at another repository.
        unset = (n for n in os.environ if n.startswith("GIT_") and not n.startswith("GIT_CONFIG_"))
        command: list[str | Path] = [*_GIT, "-C", self._folder.absolute(), *arguments]
        env = dict.fromkeys(unset) | _VARIABLES
        try:
            return process.run(command, timeout=_SECONDS, stdin=stdin.encode(), env=env)
        except FileNotFoundError:
            raise InputError("This needs git, which is not installed.") from None
        except process.ProgramTimedOut:
            raise InputError(f"git took over {_SECONDS} s to read {self._folder}.") from None
        except process.ProgramFailed as error:
            cause = " ".join(error.stderr[-600:].split()).removeprefix("fatal: ")
            raise InputError(f"git cannot read {self._folder}: {cause}") from None


def is_bot(commit: Commit) -> bool:
    return "[bot]" in commit.author or "[bot]" in commit.email


def organisations(
    commits: Sequence[Commit], addresses: Iterable[tuple[str, str]]
) -> dict[str, int]:
    """Count commits by e-mail domain. For a hidden address, use the author's last public one."""
    latest: dict[str, str | None] = {}
    for name, email in addresses:
        latest[name] = latest.get(name) or _domain(email)
    counts = Counter(_domain(c.email) or latest.get(c.author) or _UNKNOWN for c in commits)
    unknown = counts.pop(_UNKNOWN, 0)
    main = {name: n for name, n in counts.most_common(_SHOWN) if n >= len(commits) / 100}
    return main | ({_UNKNOWN: unknown} if unknown else {})


def _domain(email: str) -> str | None:
    found = _DOMAIN.search(email.rpartition("@")[2].lower()[-253:]) if "@" in email else None
    return found[0] if found and not _PERSONAL.fullmatch(found[0]) else None


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
