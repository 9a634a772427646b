"""A second root for the tests: the policy's files, without those that `planted` names.

It is made of hard links, so it takes no room. The policy's processes cannot reach it, so they
cannot change what the tests install either. While such processes run, or if another step follows,
the folders that hold no programs are shared instead, but for the tests' virtual environments.
"""
# Importing pathlib would slow every start.
# ruff: noqa: PTH101, PTH102, PTH103, PTH110, PTH112, PTH113, PTH114, PTH116, PTH118, PTH123, PTH207, PTH208

from __future__ import annotations

import filecmp
import os
import re
import shutil
import stat
import struct
from contextlib import suppress
from glob import escape, glob

from pentagym.sandbox.inside.mounts import IMAGE, ROOT, bind, checked, detach, libc, overlay
from pentagym.sandbox.inside.planted import PACKAGE_STATE, Rules
from pentagym.sandbox.inside.trees import remove

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

CHANGES = "/work/changes"

_HOME, _TRUSTED = "/work/snapshot", "/work/trusted"
_LINKS, _SCRATCH, TESTS_ROOT = f"{_HOME}/links", f"{_HOME}/scratch", f"{_HOME}/root"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/opt", *PACKAGE_STATE)
_MOUNTS = ("/proc", "/dev", "/logs", "/tests")  # which no link can cross
_RUNNERS = ("pytest", "_pytest", "pluggy", "pip")
# `python -m venv` keeps what is in the folder, so one of these is enough.
_IN_VENV = {"bin": r"activate|python[.\d]*|pytest|pip3?"}
_IN_VENV |= dict.fromkeys(("lib", "lib64"), r"python3[.\d]*")
_MAX_LINKS = 40
_OPAQUE = "user.overlay.opaque"
_CREATED, _IS_FOLDER, _OVERFLOW = 0x100 | 0x80, 0x40000000, 0x4000
_EVENT = struct.Struct("iIII")


class Snapshots:
    """Make it before the policy acts: it keeps what the task's own set-up has written."""

    def __init__(self, workdir: str, variables: dict[str, str]) -> None:
        self._has_image = os.path.isdir(IMAGE)
        self._changes = CHANGES if self._has_image else ROOT
        self._device = os.stat(self._changes).st_dev
        self._private = (*_SYSTEM, variables["HOME"].rstrip("/"))
        self._workdir = workdir
        searched = [workdir, *variables.get("PYTHONPATH", "").split(":")]
        folders = {os.path.normpath(os.path.join(workdir, each)) for each in searched}
        self._searched = {folder: set(_names(folder)) for folder in folders}
        self._watch: tuple[int, dict[int, str]] | None = None
        self._covered: list[str] = []
        os.mkdir(_TRUSTED)
        for name in os.listdir(self._changes):
            if os.path.isfile(f"{self._changes}/{name}"):
                self._trust(f"/{name}")
        for path in self._private:
            self._trust(path)
        for folder in ("/*", escape(workdir), f"{escape(workdir)}/*"):
            for name in ("*", ".*"):
                for found in glob(f"{self._changes}{folder}/{name}/pyvenv.cfg"):
                    self._trust(found[len(self._changes) :].rpartition("/")[0])

    def take(self, guard: dict[str, Any], *, busy: bool) -> list[str]:
        """Make TESTS_ROOT while the policy's processes are stopped. Returns what was left out."""
        # With no image, the original programs are this machine's, which we see too.
        found = filter(_is_like_venv, self._changed_folders("")) if guard["computed"] else ()
        self._rules = Rules(guard, [_TRUSTED, IMAGE if self._has_image else ""], found)
        self._hidden = list(self._shadows())
        for path in self._hidden:
            remove(os.fsencode(ROOT + path))
        self._shared = set(_MOUNTS)
        covered: list[str] = []
        if busy or guard["continues"]:
            covered = list(filter(self._can_cover, self._rules.venvs))
            apart = [venv for venv in self._rules.venvs if venv not in covered]
            self._shared |= set(self._shareable("", [*self._private, *apart]))
            whole = not any(venv.startswith(f"{self._workdir}/") for venv in apart)
            if whole and self._workdir not in (*self._private, "/") and _is_folder(self._workdir):
                self._shared.add(self._workdir)
            covered = [v for v in covered if v.rpartition("/")[0] in self._shared]
        if os.path.exists(_HOME):
            detach(TESTS_ROOT)
            remove(_HOME.encode())
        for folder in (_LINKS, _SCRATCH, TESTS_ROOT):
            os.makedirs(folder)
        self._link_folder("")
        for venv in covered:
            self._link_covered(venv)
        self._mount(covered)
        self._covered = covered
        self._watch = self._start_watching() if busy else None
        return self._hidden

    def planted_since(self, expected: list[str]) -> list[str]:
        """Call it after the tests. Modules that appeared in a shared folder, even for a moment."""
        while self._covered:  # a later step must be free to change it
            detach(TESTS_ROOT + (venv := self._covered.pop()))
            with suppress(OSError):  # it is not empty
                if _is_folder(venv):
                    os.rmdir(ROOT + venv)  # noqa: PTH106
        if self._watch is None:
            return []
        (events, folders), self._watch = self._watch, None
        found = set(self._shadows())
        for watch, mask, name in _events(events):
            if mask & _OVERFLOW:
                found.add("more files than can be watched")
            # A plain folder may well be called `html`, so only the runners' names count for those.
            elif name not in self._searched[folders[watch]] and self._rules.shadows(
                folders[watch], name, bool(mask & _IS_FOLDER) and name in _RUNNERS
            ):
                found.add(os.path.join(folders[watch], name))
        return sorted(path for path in found if path.rpartition("/")[2] not in expected)

    def _trust(self, path: str) -> None:
        source = self._changes + path
        if not os.path.lexists(source) or os.lstat(source).st_dev != self._device:
            return
        os.makedirs(_TRUSTED + path.rpartition("/")[0], exist_ok=True)
        if stat.S_ISDIR(os.lstat(source).st_mode):
            for name in os.listdir(source):
                self._trust(f"{path}/{name}")
        elif not os.path.lexists(_TRUSTED + path) and (
            os.path.islink(source) or os.path.isfile(source)
        ):
            shutil.copy2(source, _TRUSTED + path, follow_symlinks=False)

    def _changed_folders(self, folder: str) -> Iterator[str]:
        """With the links, which may lead to one."""
        for entry in list(os.scandir(self._changes + folder)):
            path = f"{folder}/{entry.name}"
            if entry.is_symlink():
                yield path
            elif entry.is_dir() and entry.stat().st_dev == self._device and path not in _MOUNTS:
                yield path
                yield from self._changed_folders(path)

    def _shadows(self) -> Iterator[str]:
        for folder, before in self._searched.items():
            for name in sorted(set(_names(folder)) - before):
                path = os.path.join(folder, name)
                inner = _names(path)
                is_package = os.path.islink(ROOT + path) and "." not in name
                is_package |= any(each.startswith("__init__.") for each in inner)
                is_package |= name == "org" and "python" in inner  # `copy` looks for Jython
                if self._rules.shadows(folder, name, is_package):
                    yield path

    def _can_cover(self, venv: str) -> bool:
        """Whether the tests' own can be mounted in a shared folder. That leaves an empty folder
        there from the start, which cannot be removed. Otherwise only its neighbours are shared.
        """
        parent, use = venv.rpartition("/")[0], self._rules.venvs[venv]
        exists = any(os.path.isdir(root + venv) for root in (_TRUSTED, IMAGE))
        cannot_move = (parent == self._workdir or parent.count("/") == 1) and _is_folder(parent)
        return cannot_move and (use == "made" or (use == "used" and exists))

    def _shareable(self, folder: str, private: list[str]) -> Iterator[str]:
        for path in (f"{folder}/{name}" for name in os.listdir(ROOT + folder)):
            if path in private or not _is_folder(path):
                continue
            if any(each.startswith(f"{path}/") for each in private):
                yield from self._shareable(path, private)
            elif not self._rules.hides(path, ROOT + path):
                yield path

    def _link_covered(self, venv: str) -> None:
        parent, _, name = venv.rpartition("/")
        os.makedirs(_LINKS + parent, exist_ok=True)
        if os.path.lexists(self._changes + venv):
            self._link_folder(parent, [name])
        if not _is_folder(venv):
            remove(os.fsencode(ROOT + venv))
            os.mkdir(ROOT + venv)
        os.makedirs(_LINKS + venv, exist_ok=True)

    def _link_folder(self, folder: str, names: list[str] | None = None) -> None:
        for path in (f"{folder}/{name}" for name in names or os.listdir(self._changes + folder)):
            source, target = self._changes + path, _LINKS + path
            found = os.lstat(source)
            if found.st_dev != self._device:  # this machine's programs
                self._shared.add(path)
            if path in self._shared:
                os.mkdir(target) if stat.S_ISDIR(found.st_mode) else open(target, "x").close()
            elif self._rules.hides(path, source):
                self._restore(path)
            elif stat.S_ISDIR(found.st_mode):
                os.mkdir(target)
                self._link_folder(path)
                _copy_attributes(source, target, found, opaque=not self._rules.in_venv(path))
            elif stat.S_ISREG(found.st_mode) and self._rules.needs_copy(path):
                shutil.copy2(source, target)
            else:
                os.link(source, target, follow_symlinks=False)

    def _restore(self, path: str) -> None:
        trusted, target = _TRUSTED + path, _LINKS + path
        if _differs(self._changes + path, trusted):
            self._hidden.append(path)
        if os.path.isdir(trusted) and not os.path.islink(trusted):
            shutil.copytree(trusted, target, symlinks=True)
        elif os.path.lexists(trusted):
            shutil.copy2(trusted, target, follow_symlinks=False)

    def _mount(self, covered: list[str]) -> None:
        overlay(_LINKS, _SCRATCH, TESTS_ROOT) if self._has_image else bind(_LINKS, TESTS_ROOT)
        for number, venv in enumerate(covered):
            os.mkdir(f"{_HOME}/{number}")
            bind(TESTS_ROOT + venv, f"{_HOME}/{number}")
        for path in sorted(self._shared):
            if os.path.realpath(TESTS_ROOT + path) == TESTS_ROOT + path:
                with suppress(FileNotFoundError):  # it is inside a folder that was left out
                    bind(ROOT + path, TESTS_ROOT + path)
        for number, venv in enumerate(covered):
            bind(f"{_HOME}/{number}", TESTS_ROOT + venv)
            detach(f"{_HOME}/{number}")

    def _start_watching(self) -> tuple[int, dict[int, str]]:
        events = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        return events, {
            checked(libc.inotify_add_watch(events, os.fsencode(ROOT + folder), _CREATED)): folder
            for folder in filter(_is_folder, self._searched)
        }


def _is_folder(path: str) -> bool:
    """With no link on the way, which could lead us out of the root."""
    full = (ROOT + path).rstrip("/")
    return os.path.isdir(full) and os.path.realpath(full) == full


def _names(folder: str) -> list[str]:
    return os.listdir(ROOT + folder) if _is_folder(folder) else []


def _is_like_venv(path: str) -> bool:
    names = _names(folder := _followed(path))
    return "pyvenv.cfg" in names or any(
        re.fullmatch(pattern, name)
        for inner, pattern in _IN_VENV.items()
        if inner in names
        for name in _names(_followed(f"{folder}/{inner}"))
    )


def _followed(path: str) -> str:
    """Where its links lead, as seen from inside the root."""
    done, left, links = "", path.split("/"), 0
    while left:
        name = left.pop(0)
        if name == "..":
            done = done.rpartition("/")[0]
        elif links < _MAX_LINKS and os.path.islink(link := f"{ROOT}{done}/{name}"):
            target, links = os.readlink(link), links + 1  # noqa: PTH115
            done, left = "" if target[0] == "/" else done, [*target.split("/"), *left]
        elif name not in ("", "."):
            done += f"/{name}"
    return done


def _copy_attributes(source: str, target: str, found: os.stat_result, *, opaque: bool) -> None:
    with suppress(OSError):  # most folders do not replace the image's
        if opaque:
            os.setxattr(target, _OPAQUE, os.getxattr(source, _OPAQUE))
    os.chmod(target, stat.S_IMODE(found.st_mode))
    os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))


def _differs(source: str, trusted: str) -> bool:
    """Cached bytecode does not count, as any use of Python writes it."""
    if source.endswith(("/__pycache__", ".pyc")):
        return False
    if os.path.islink(source):
        return not os.path.islink(trusted) or os.readlink(source) != os.readlink(trusted)  # noqa: PTH115
    if os.path.isdir(source):
        return any(_differs(f"{source}/{n}", f"{trusted}/{n}") for n in os.listdir(source))
    both = os.path.isfile(source) and os.path.isfile(trusted)
    return not (both and filecmp.cmp(source, trusted, shallow=False))


def _events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    data = b""
    with suppress(BlockingIOError):
        while len(data) < 2**24:
            data += os.read(descriptor, 2**20)
    os.close(descriptor)
    at = 0
    while at < len(data):
        watch, mask, _, size = _EVENT.unpack_from(data, at)
        at += _EVENT.size + size
        yield watch, mask, os.fsdecode(data[at - size : at].rstrip(b"\0"))
