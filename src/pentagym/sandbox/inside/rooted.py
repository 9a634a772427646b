"""A supervisor whose commands get a whole writable file system, and are root in it.

It stays in the ordinary sandbox, with the host's Python, so an image needs none. A command is put
in one of three places:

- `inside`: the new root, with no capability but those over its own files and ports.
- `sealed`: the same, but with a /tests and a /logs/verifier that only it can see. Once the
  host has asked for a guard, its root is a `snapshot`.
- `outside`: beside the supervisor.

The last two hold one more capability, of no use to them. The kernel then refuses to let a command
`inside` trace them, or reach their files and variables through /proc.
"""
# ruff: noqa: PTH102, PTH103, PTH112, PTH113, PTH114, PTH118, PTH120, PTH208 (pathlib is slow)

from __future__ import annotations

import array  # noqa: F401 (socket.send_fds imports it, and no import may follow a chroot)
import ctypes
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256

from pentagym.sandbox.inside.attempts import answer, watch
from pentagym.sandbox.inside.child import Child
from pentagym.sandbox.inside.confine import Confinement
from pentagym.sandbox.inside.frames import unpack
from pentagym.sandbox.inside.mounts import (
    IMAGE,
    ROOT,
    bind,
    checked,
    libc,
    overlay,
    own_network,
    unshare,
)
from pentagym.sandbox.inside.snapshot import CHANGES, TESTS_ROOT, Snapshots
from pentagym.sandbox.inside.supervisor import Supervisor, error_reply, supervise
from pentagym.sandbox.inside.trees import content_of, read, remove, write

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any

CHANNEL = "PENTAGYM_CHANNEL"
"""Names the descriptor on which the host asks for sockets, even while a command runs."""
OWN_NETWORK = "PENTAGYM_OWN_NETWORK"
SETTINGS = "/logs/.settings"
SEALED = {"/tests": "/tmp/tests", "/logs/verifier": "/tmp/verifier", SETTINGS: "/tmp/settings"}
"""Each private folder, and where it is kept."""

_DROP_BOUND, _CAPABILITY_VERSION = 24, 0x20080522
_OVER_FILES = 1 << 1 | 1 << 3  # CAP_DAC_OVERRIDE and CAP_FOWNER
_LOW_PORTS = 1 << 10  # CAP_NET_BIND_SERVICE
_MARK = 1 << 28  # CAP_LEASE
# There is one user, so apt cannot change to another. Our proxy takes one request at a time.
_APT = (
    "/etc/apt/apt.conf.d/99-one-user",
    b'APT::Sandbox::User "root";\nAcquire::http::Pipeline-Depth "0";\n',
)
_STOP_SECONDS = 2.0


class Rooted(Supervisor):
    def __init__(self, output: int, confinement: Confinement) -> None:
        super().__init__(output, confinement)
        self._place, self._folder = b"inside", b"/"
        self._variables: dict[bytes, bytes] = {}
        self._snapshots: Snapshots | None = None
        self._sealed_root = ROOT
        self._to_supervisor: socket.socket | None = None
        self._tests_stayed_in = False
        self._channel = socket.socket(fileno=int(os.environ.pop(CHANNEL)))
        self._channel.set_inheritable(False)
        self._listeners[self._channel.fileno()] = self._send_socket
        self._capabilities = _OVER_FILES
        self._routed = not os.environ.pop(OWN_NETWORK, None)
        if not self._routed:
            own_network()
            self._capabilities |= _LOW_PORTS
        _make_root()
        self._outside = os.open("/", os.O_RDONLY)
        with self._inside():
            if os.path.isdir(os.path.dirname(_APT[0])):
                write(_APT[0].encode(), [b"f", b"", _APT[1]])

    def _handle(self, verb: bytes, subject: bytes, data: bytes, number: bytes) -> list[bytes]:
        if verb == b"place":
            self._place, self._folder, self._variables = subject, number, _paired(unpack(data))
            return [b"ok"]
        if verb == b"network":
            tables = (_text(f"/proc/net/{name}") for name in ("snmp", "tcp", "tcp6"))
            return [b"ok", b"%d" % self._is_busy(), b"%d" % self._tests_stayed_in, *tables]
        on_snapshot = verb in (b"trust", b"guard", b"planted")
        if not on_snapshot and verb not in (b"seal", b"write", b"replace", b"read", b"identify"):
            return super()._handle(verb, subject, data, number)
        try:
            if on_snapshot:
                with self._stopped():
                    return [b"ok", *map(os.fsencode, self._on_snapshot(verb, json.loads(data)))]
            if verb == b"seal":
                return [b"ok", *_seal(SEALED[subject.decode()].encode(), unpack(data))]
            with self._inside():
                return [b"ok", *_on_files(verb, subject, unpack(data))]
        except (OSError, RecursionError) as error:
            return error_reply(error)

    def _start(self, command: bytes) -> Child:
        if self._place != b"sealed":
            return super()._start(command)
        self._tests_stayed_in = False
        if not (self._routed or self._is_busy()):
            return super()._start(command)
        ours, self._to_supervisor = socket.socketpair()
        with ours:
            try:
                child = super()._start(command)
            finally:
                self._to_supervisor.close()
                self._to_supervisor = None
            for listener in socket.recv_fds(ours, 2, 1)[1]:
                os.set_inheritable(listener, False)
                self._listeners[listener] = partial(self._note_attempt, listener)
                self._tests_stayed_in = True
        return child

    def _note_attempt(self, listener: int) -> None:
        if (outside := answer(listener, routed=self._routed)) is None:
            del self._listeners[listener]
            os.close(listener)
        elif outside:
            self._tests_stayed_in = False

    def _on_snapshot(self, verb: bytes, given: Any) -> list[str]:
        if verb == b"trust":
            self._snapshots = Snapshots(*given)
            return []
        assert self._snapshots is not None
        if verb == b"planted":
            return self._snapshots.planted_since(given)
        self._sealed_root = TESTS_ROOT
        return self._snapshots.take(given, busy=self._is_busy())

    def _others(self) -> list[str]:
        assert self._confinement is not None
        return self._confinement.others()

    def _is_busy(self) -> bool:
        """Whether anything runs but the kept shell and our helper."""
        return bool(set(map(int, self._others())) - {child.pid for child in self._kept.values()})

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """So that no folder is swapped for a link while we go through it."""
        _signal_all(signal.SIGSTOP)
        deadline = time.monotonic() + _STOP_SECONDS
        while any(map(_is_running, self._others())) and time.monotonic() < deadline:
            time.sleep(0.001)
        try:
            yield
        finally:
            _signal_all(signal.SIGCONT)

    def _send_socket(self) -> None:
        """A TCP socket of this network, or given a command, one that is its input and output."""
        if not (request := self._channel.recv(2**17)):
            del self._listeners[self._channel.fileno()]
            return
        command, folder, *pairs = unpack(request)
        try:
            with self._spawn(command, folder, pairs) if command else socket.socket() as made:
                socket.send_fds(self._channel, [b"ok"], [made.fileno()])
        except OSError as error:
            with suppress(OSError):
                self._channel.send(str(error).encode())

    def _spawn(self, command: bytes, folder: bytes, pairs: list[bytes]) -> socket.socket:
        ours, theirs = socket.socketpair()

        def prepare() -> None:
            self._place, self._folder, self._variables = b"inside", folder, _paired(pairs)
            for number in (0, 1):
                os.dup2(theirs.fileno(), number)
            self._prepare()

        with theirs:
            child = Child(command, self._output, prepare)
        self._children[child.pid] = child
        self._streams.update(child.streams)
        return ours

    def _prepare(self) -> None:
        super()._prepare()
        root = self._sealed_root if self._place == b"sealed" else ROOT
        if self._place == b"sealed":
            unshare()
            for target, source in SEALED.items():
                bind(source, root + target)
        if self._place != b"outside":
            os.chroot(root)
            os.chdir("/")
            os.environb.clear()
            os.environb.update(self._variables)
        _keep_only(self._capabilities | (0 if self._place == b"inside" else _MARK))
        os.makedirs(self._folder, exist_ok=True)
        os.chdir(self._folder)
        if self._to_supervisor is not None:
            watch(self._to_supervisor)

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
    unshare()
    if os.path.isdir(IMAGE):
        for folder in (ROOT, CHANGES, "/work/scratch"):
            os.mkdir(folder)
        overlay(CHANGES, "/work/scratch", ROOT)
    for folder in ("/tmp", "/root", "/logs/agent", "/logs/artifacts"):
        _make_folder(folder)
    for folder in filter(os.path.isdir, ("/proc", "/dev", "/opt/pentagym")):
        bind(folder, _make_folder(folder))
    # A mount point cannot be moved, as would be needed to swap a sealed folder for another.
    for folder in ("/logs", *SEALED):
        bind(_make_folder(folder), ROOT + folder)


def _make_folder(folder: str) -> str:
    """In the new root, where a link would lead us out of it."""
    path = ROOT
    for name in folder.split("/")[1:]:
        path += f"/{name}"
        if os.path.islink(path) or not os.path.isdir(path):
            remove(path.encode())
            os.mkdir(path)
    return path


def _seal(folder: bytes, files: list[bytes]) -> list[bytes]:
    remove(folder)
    os.mkdir(folder)
    write(folder, files)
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


def _paired(fields: list[bytes]) -> dict[bytes, bytes]:
    return dict(zip(fields[::2], fields[1::2]))  # noqa: B905 (Python 3.9)


def _text(path: str) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""


def _is_running(pid: str) -> bool:
    return _text(f"/proc/{pid}/stat").rpartition(b")")[2][1:2] in (b"R", b"S")


def _signal_all(number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(-1, number)


def _keep_only(capabilities: int) -> None:
    for number in range(64):
        if not capabilities >> number & 1:
            libc.prctl(_DROP_BOUND, number, 0, 0, 0)  # it refuses numbers that are not in use
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    checked(libc.capset(header, (ctypes.c_uint32 * 6)(capabilities, capabilities)))


def main(kind: str, memory: int, processes: int, output: int, reserve: int) -> None:
    supervise(Confinement(memory, reserve, processes, kind), partial(Rooted, output))
