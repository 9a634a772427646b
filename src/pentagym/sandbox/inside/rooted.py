"""A supervisor whose commands get a whole writable file system, and are root in it.

It stays in the ordinary sandbox, with the host's Python, so an image needs none. A command is put
in one of three places:

- `inside`: the new root, with no capability but those over its own files.
- `sealed`: the same, but with a /tests and a /logs/verifier that only it can see.
- `outside`: beside the supervisor.

The last two hold one more capability, of no use to them. The kernel then refuses to let a command
`inside` trace them, or reach their files and variables through /proc.
"""
# ruff: noqa: PTH102, PTH103, PTH112, PTH113, PTH114, PTH118, PTH120, PTH208 (pathlib is slow)

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256

from pentagym.sandbox.inside.confine import Confinement
from pentagym.sandbox.inside.frames import unpack
from pentagym.sandbox.inside.supervisor import Supervisor, error_reply, supervise
from pentagym.sandbox.inside.trees import content_of, read, remove, write

IMAGE, ROOT = "/image", "/work/root"
SEALED = {"/tests": "/tmp/tests", "/logs/verifier": "/tmp/verifier"}
"""Each private folder, and where it is kept."""

_NEW_MOUNTS, _BIND_ALL = 0x20000, 0x1000 | 0x4000
_DROP_BOUND, _CAPABILITY_VERSION = 24, 0x20080522
_OVER_FILES = 1 << 1 | 1 << 3  # CAP_DAC_OVERRIDE and CAP_FOWNER
_MARK = 1 << 28  # CAP_LEASE
# There is one user, so apt cannot change to another.
_APT = ("/etc/apt/apt.conf.d/99-one-user", b'APT::Sandbox::User "root";\n')

_libc = ctypes.CDLL(None, use_errno=True)


class Rooted(Supervisor):
    def __init__(self, output: int, confinement: Confinement) -> None:
        super().__init__(output, confinement)
        self._place, self._folder = b"inside", b"/"
        self._variables: dict[bytes, bytes] = {}
        _make_root()
        self._outside = os.open("/", os.O_RDONLY)
        with self._inside():
            if os.path.isdir(os.path.dirname(_APT[0])):
                write(_APT[0].encode(), [b"f", b"", _APT[1]])

    def _handle(self, verb: bytes, subject: bytes, data: bytes, number: bytes) -> list[bytes]:
        if verb == b"place":
            self._place, self._folder, pairs = subject, number, unpack(data)
            self._variables = dict(zip(pairs[::2], pairs[1::2]))  # noqa: B905 (Python 3.9)
            return [b"ok"]
        if verb not in (b"seal", b"write", b"replace", b"read", b"identify"):
            return super()._handle(verb, subject, data, number)
        try:
            if verb == b"seal":
                return [b"ok", *_seal(unpack(data))]
            with self._inside():
                return [b"ok", *_on_files(verb, subject, unpack(data))]
        except (OSError, RecursionError) as error:
            return error_reply(error)

    def _prepare(self) -> None:
        super()._prepare()
        if self._place == b"sealed":
            _checked(_libc.unshare(_NEW_MOUNTS))
            for target, source in SEALED.items():
                _bind(source, ROOT + target)
        if self._place != b"outside":
            os.chroot(ROOT)
            os.chdir("/")
            os.environb.clear()
            os.environb.update(self._variables)
        _keep_only(_OVER_FILES if self._place == b"inside" else _OVER_FILES | _MARK)
        os.makedirs(self._folder, exist_ok=True)
        os.chdir(self._folder)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Paths resolve as a command sees them. An import in here would run the policy's code."""
        finders, sys.meta_path = sys.meta_path, []
        os.chroot(ROOT)
        try:
            os.chdir("/")
            yield
        finally:
            os.fchdir(self._outside)
            os.chroot(".")
            os.chdir("/work")
            sys.meta_path = finders


def _make_root() -> None:
    _checked(_libc.unshare(_NEW_MOUNTS))
    if os.path.isdir(IMAGE):
        for folder in (ROOT, "/work/changes", "/work/scratch"):
            os.mkdir(folder)
        layers = f"lowerdir={IMAGE},upperdir=/work/changes,workdir=/work/scratch,userxattr"
        _checked(_libc.mount(b"overlay", ROOT.encode(), b"overlay", 0, layers.encode()))
    for folder in ("/tmp", "/root", "/logs/agent", "/logs/artifacts"):
        _make_folder(folder)
    for folder in filter(os.path.isdir, ("/proc", "/dev", "/opt/pentagym")):
        _bind(folder, _make_folder(folder))
    # A mount point cannot be moved, as would be needed to swap a sealed folder for another.
    for folder in ("/logs", *SEALED):
        _bind(_make_folder(folder), ROOT + folder)


def _make_folder(folder: str) -> str:
    """In the new root, where a link would lead us out of it."""
    path = ROOT
    for name in folder.split("/")[1:]:
        path += f"/{name}"
        if os.path.islink(path) or not os.path.isdir(path):
            remove(path.encode())
            os.mkdir(path)
    return path


def _seal(tests: list[bytes]) -> list[bytes]:
    for folder in SEALED.values():
        remove(folder.encode())
        os.mkdir(folder)
    write(SEALED["/tests"].encode(), tests)
    return []


def _on_files(verb: bytes, subject: bytes, fields: list[bytes]) -> list[bytes]:
    if verb == b"read":
        return read(subject, fields)
    if verb == b"identify":
        return list(map(partial(_identify, subject.split(b":")), fields))
    if verb == b"replace" and os.path.isdir(subject):
        for name in os.listdir(subject):
            remove(os.path.join(subject, name))
    write(subject, fields)
    return []


def _identify(folders: list[bytes], name: bytes) -> bytes:
    for path in (os.path.join(folder, name) for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return sha256(content_of(path)).digest()
    return b""


def _bind(source: str, target: str) -> None:
    _checked(_libc.mount(source.encode(), target.encode(), None, _BIND_ALL, None))


def _keep_only(capabilities: int) -> None:
    for number in range(64):
        if not capabilities >> number & 1:
            _libc.prctl(_DROP_BOUND, number, 0, 0, 0)  # it refuses numbers that are not in use
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    _checked(_libc.capset(header, (ctypes.c_uint32 * 6)(capabilities, capabilities)))


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def main(kind: str, memory: int, processes: int, output: int, reserve: int) -> None:
    supervise(Confinement(memory, reserve, processes, kind), partial(Rooted, output))
