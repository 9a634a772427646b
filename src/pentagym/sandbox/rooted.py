"""A sandbox with a whole writable file system, as tasks that were made for containers expect."""

import asyncio
import json
import os
import platform
import socket
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pentagym.core.errors import InputError, SandboxFailure
from pentagym.sandbox.backends import bubblewrap
from pentagym.sandbox.box import Result, Sandbox, encoded, file_reply, without_null
from pentagym.sandbox.inside.frames import HEADER, pack
from pentagym.sandbox.inside.mounts import IMAGE, ROOT
from pentagym.sandbox.inside.rooted import CHANNEL, OWN_NETWORK, SEALED
from pentagym.sandbox.inside.trees import FILE
from pentagym.sandbox.launch import Backend, Launch, Settings
from pentagym.system import threads

_OLDEST_FOR_IMAGES = (6, 6)  # before that, an overlay held in memory cannot replace a folder
_CAPABILITIES = ("SYS_ADMIN", "SYS_CHROOT", "SETPCAP", "DAC_OVERRIDE", "FOWNER", "LEASE")
_OWN_NETWORK = (
    *("--cap-add", "CAP_NET_ADMIN", "--cap-add", "CAP_NET_BIND_SERVICE"),
    *("--setenv", OWN_NETWORK, "1"),
)
_ACCOUNTS = {"passwd": b"root:x:0:0::/root:/bin/sh\n", "group": b"root:x:0:\n"}
_VARIABLES = {
    "HOME": "/root",
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
}
_CERTIFICATES = Path("/etc/ssl/certs/ca-certificates.crt")
# An address with no route, so that a look-up counts as an attempt to reach the network.
_NO_RESOLVER = b"nameserver 192.0.2.1\n"
_LISTENING = "0A"
_SOCKET_SECONDS = 60.0


@dataclass(frozen=True)
class Guard:
    """What `inside.planted` needs to know of a task, to tell its work from a planted file."""

    instruction: str
    reserved: list[str]
    """Modules that must not come from the policy."""
    imported: list[str]
    """Modules that the tests import."""
    may_install: bool
    """Whether new Python packages may be part of the work."""
    reset: list[str]
    """Folders that the tests get as they were at the start."""
    continues: bool
    """Whether another step follows, which must find what the tests leave."""
    venvs: dict[str, str]
    """The tests' virtual environments, each "made", "used", or "tested" for being there."""
    computed: str | None
    """The same for those whose paths are known only as the tests run, if there are any."""


class Traffic(NamedTuple):
    busy: bool
    """Whether a process runs in the background."""
    unrouted: int
    """Attempts so far to reach an address outside the sandbox."""
    ports: set[int]
    """Those that something listens on."""
    sealed_stayed_in: bool
    """Whether the last sealed command is known to have made none of the attempts."""


class Entry(NamedTuple):
    kind: bytes
    """One of those in `inside.trees`."""
    path: bytes
    """Relative to the folder or file that is read or written. It is empty for that path itself."""
    content: bytes = b""


class RootedSandbox(Sandbox):
    """Changes are held in memory, up to `disk_mb`. Use `write` and `read`, not `put` and `get`.

    Args:
        root: An unpacked image, owned by the sandbox's user. Without one, it has this machine's
            programs, read-only.
        network: Share this machine's network, loopback included.
    """

    def __init__(
        self,
        root: Path | None,
        workdir: str,
        variables: Mapping[str, str],
        *,
        network: bool = False,
        **limits: Any,
    ) -> None:
        super().__init__(**limits)
        self.workdir = workdir
        self._variables = _VARIABLES | dict(variables)
        self._rooted = _Backend(root, network)
        self._asking = asyncio.Lock()

    @property
    def shares_network(self) -> bool:
        return self._rooted.network

    def variable(self, name: str) -> str | None:
        """As every command starts with it."""
        return self._variables.get(name)

    async def start(self, hosts: Mapping[str, str] | None = None) -> None:
        """`hosts` gives further names their addresses."""
        more = "".join(f"{address} {name}\n" for name, address in (hosts or {}).items())
        files = {"hosts": encoded(f"127.0.0.1 localhost sandbox\n::1 localhost sandbox\n{more}")}
        files |= {} if self._rooted.network else {"resolv.conf": _NO_RESOLVER}
        if self._rooted.image is None:
            files |= _ACCOUNTS
            if os.access(_CERTIFICATES, os.R_OK):
                files[str(_CERTIFICATES.relative_to("/etc"))] = _CERTIFICATES.read_bytes()
        if self._rooted.network and os.access("/etc/resolv.conf", os.R_OK):
            files["resolv.conf"] = Path("/etc/resolv.conf").read_bytes()
        await self.write("/etc", [Entry(FILE, name.encode(), text) for name, text in files.items()])
        await self._set_place("inside", {})

    async def close(self) -> None:
        await super().close()
        for channel in self._rooted.channels:
            channel.close()

    async def new_socket(self) -> socket.socket:
        """A TCP socket of the sandbox's network, for us to listen or connect with."""
        return await self._ask_for_socket("")

    async def spawn(self, command: str) -> socket.socket:
        """Start a command in the background. The socket is its standard input and output."""
        return await self._ask_for_socket(command)

    async def traffic(self) -> Traffic:
        _, busy, stayed_in, counters, *tables = await self._request([b"network", b"", b"", b""])
        names, values = (line.split() for line in counters.decode().splitlines()[:2])
        unrouted = int(values[names.index("OutNoRoutes")])
        ports = listening_ports(b"".join(tables).decode())
        return Traffic(busy == b"1", unrouted, ports, stayed_in == b"1")

    async def trust(self) -> None:
        """Note the files as they are now, for `guard`."""
        await self._json_request(b"trust", [self.workdir, self._variables])

    async def guard(self, guard: Guard) -> list[str]:
        """Keep what was planted since `trust` from sealed commands. Returns it. Raises OSError."""
        place = {"variables": self._variables, "workdir": self.workdir}
        return await self._json_request(b"guard", asdict(guard) | place)

    async def planted_since(self, expected: Iterable[str]) -> list[str]:
        """Modules planted since `guard` where it cannot hide them, but for the `expected` names."""
        return await self._json_request(b"planted", list(expected))

    async def write(self, path: str, entries: Iterable[Entry], *, replace: bool = False) -> None:
        """Add to a folder, or to `replace` it, empty it first. Raises OSError."""
        await self._files_request(b"replace" if replace else b"write", path, _flat(entries))

    async def read(self, path: str, excluded: Iterable[str] = ()) -> list[Entry]:
        """A folder or a file. Nothing, if it is not there. Raises OSError."""
        fields = await self._files_request(b"read", path, list(map(encoded, excluded)))
        return [Entry(*fields[at : at + 3]) for at in range(0, len(fields), 3)]

    async def identify(self, programs: Collection[str]) -> dict[str, bytes]:
        """A digest of what each of these names or paths would run, if anything."""
        names = list(map(encoded, programs))
        digests = await self._files_request(b"identify", self._variables["PATH"], names)
        return {name: digest for name, digest in zip(programs, digests, strict=True) if digest}

    async def run_with(self, command: str, variables: Mapping[str, str], timeout: float) -> Result:
        return await self._run_at("inside", command, variables, timeout)

    async def run_sealed(
        self,
        command: str,
        files: Mapping[str, list[Entry]],
        variables: Mapping[str, str],
        timeout: float,
    ) -> Result:
        """With only these `files` in each folder of `SEALED`, hidden from other commands."""
        for folder in SEALED:
            await self._files_request(b"seal", folder, _flat(files.get(folder, ())))
        return await self._run_at("sealed", command, variables, timeout)

    async def sealed_output(self, name: str, max_bytes: int) -> bytes:
        """A file that the last sealed command left in /logs/verifier. Raises OSError."""
        return await self.get(f"{SEALED['/logs/verifier']}/{name}", max_bytes=max_bytes)

    async def start_helper(self, command: str, data: bytes, timeout: float) -> tuple[Result, bytes]:
        await self._set_place("outside", {})
        outcome = await super().start_helper(command, data, timeout)
        await self._set_place("inside", {})
        return outcome

    async def _run_at(
        self, place: str, command: str, variables: Mapping[str, str], timeout: float
    ) -> Result:
        await self._set_place(place, variables)
        result = await self.run(command, timeout=timeout)
        await self._set_place("inside", {})
        return result

    async def _set_variables(self, variables: Mapping[str, str]) -> None:
        await self._set_place("inside", variables)

    async def _set_place(self, place: str, variables: Mapping[str, str]) -> None:
        """Choose where the next commands start, and with which further variables."""
        packed = _packed(self._pairs(variables))
        folder = "/" if place == "outside" else self.workdir
        await self._request([b"place", place.encode(), packed, without_null(folder)])

    def _pairs(self, variables: Mapping[str, str]) -> list[bytes]:
        pairs = (self._variables | dict(variables)).items()
        return [without_null(text) for pair in pairs for text in pair]

    async def _ask_for_socket(self, command: str) -> socket.socket:
        request = _packed([without_null(command), without_null(self.workdir), *self._pairs({})])
        async with self._asking:
            try:
                return await asyncio.to_thread(_exchange_socket, self._rooted.channels[-1], request)
            except OSError as error:
                raise SandboxFailure(f"The sandbox gave no socket: {error}") from None

    async def _json_request(self, verb: bytes, value: object) -> list[str]:
        reply = await self._request([verb, b"", json.dumps(value).encode(), b""], _SOCKET_SECONDS)
        return [path.decode(errors="replace") for path in file_reply(reply, "/")]

    async def _files_request(self, verb: bytes, path: str, fields: list[bytes]) -> list[bytes]:
        reply = await self._request([verb, without_null(path), _packed(fields), b""])
        return file_reply(reply, path)

    async def backend(self) -> Backend:
        if reason := await threads.call(self._rooted.problem):
            raise InputError(f"There is no sandbox for this task: {reason}.")
        return self._rooted


@dataclass(frozen=True)
class _Backend:
    image: Path | None
    network: bool
    channels: list[socket.socket] = field(default_factory=list)
    """Our end of the channel of each launch."""

    @property
    def kind(self) -> str:
        return "rooted" if self.image is None else "image"

    def problem(self) -> str | None:
        return problem(with_image=self.image is not None)

    def launch(self, settings: Settings) -> Launch:
        flags = ["--uid", "0", "--gid", "0", *(["--share-net"] if self.network else _OWN_NETWORK)]
        flags += [word for name in _CAPABILITIES for word in ("--cap-add", f"CAP_{name}")]
        shown = ["--ro-bind", str(self.image), IMAGE] if self.image else bubblewrap.base(ROOT)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(_SOCKET_SECONDS)
        self.channels.append(ours)
        flags += ["--setenv", CHANNEL, str(theirs.fileno())]
        launch = bubblewrap.launch(settings, flags + shown, as_root=True)
        launch.descriptors.append(theirs.detach())
        return launch


@cache
def problem(*, with_image: bool) -> str | None:
    """Why there can be no such sandbox on this machine. Blocks."""
    if platform.system() != "Linux":
        return "it needs Linux"
    if reason := bubblewrap.Bubblewrap().problem():
        return f"bubblewrap: {reason}"
    if with_image and bubblewrap.kernel() < _OLDEST_FOR_IMAGES:
        return "an image needs Linux 6.6 or later"
    return None


def listening_ports(table: str) -> set[int]:
    """From the text of /proc/net/tcp."""
    rows = (line.split() for line in table.splitlines())
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3:4] == [_LISTENING]}


def _exchange_socket(channel: socket.socket, request: bytes) -> socket.socket:
    channel.send(request)
    answer, descriptors, *_ = socket.recv_fds(channel, 1024, 1, socket.MSG_CMSG_CLOEXEC)
    if not descriptors:
        raise OSError(answer.decode(errors="replace") or "it has stopped")
    made = socket.socket(fileno=descriptors[0])
    made.setblocking(False)
    made.set_inheritable(False)
    return made


def _flat(entries: Iterable[Entry]) -> list[bytes]:
    return [field for entry in entries for field in entry]


def _packed(fields: list[bytes]) -> bytes:
    return pack(fields)[HEADER:]
