"""A sandbox with a whole writable file system, as tasks that were made for containers expect."""

import os
import platform
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pentagym.core.errors import InputError
from pentagym.sandbox.backends import bubblewrap
from pentagym.sandbox.box import Result, Sandbox, encoded, file_reply, without_null
from pentagym.sandbox.inside.frames import HEADER, pack
from pentagym.sandbox.inside.rooted import IMAGE, ROOT, SEALED
from pentagym.sandbox.inside.trees import FILE
from pentagym.sandbox.launch import Backend, Launch, Settings
from pentagym.system import threads

_OLDEST_FOR_IMAGES = (6, 6)  # before that, an overlay held in memory cannot replace a folder
_CAPABILITIES = ("SYS_ADMIN", "SYS_CHROOT", "SETPCAP", "DAC_OVERRIDE", "FOWNER", "LEASE")
_ACCOUNTS = {"passwd": b"root:x:0:0::/root:/bin/sh\n", "group": b"root:x:0:\n"}
_VARIABLES = {
    "HOME": "/root",
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
}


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

    async def start(self) -> None:
        files = {"hosts": b"127.0.0.1 localhost sandbox\n::1 localhost\n"}
        files |= _ACCOUNTS if self._rooted.image is None else {}
        if self._rooted.network and os.access("/etc/resolv.conf", os.R_OK):
            files["resolv.conf"] = Path("/etc/resolv.conf").read_bytes()
        await self.write("/etc", [Entry(FILE, name.encode(), text) for name, text in files.items()])
        await self._set_place("inside", {})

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
        self, command: str, tests: Iterable[Entry], variables: Mapping[str, str], timeout: float
    ) -> Result:
        """With `tests` in /tests and an empty /logs/verifier, both hidden from other commands."""
        await self._files_request(b"seal", "/tests", _flat(tests))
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
        pairs = (self._variables | dict(variables)).items()
        packed = _packed([without_null(text) for pair in pairs for text in pair])
        folder = "/" if place == "outside" else self.workdir
        await self._request([b"place", place.encode(), packed, without_null(folder)])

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

    @property
    def kind(self) -> str:
        return "rooted" if self.image is None else "image"

    def problem(self) -> str | None:
        return problem(with_image=self.image is not None)

    def launch(self, settings: Settings) -> Launch:
        flags = ["--uid", "0", "--gid", "0", *(["--share-net"] if self.network else [])]
        flags += [word for name in _CAPABILITIES for word in ("--cap-add", f"CAP_{name}")]
        shown = ["--ro-bind", str(self.image), IMAGE] if self.image else bubblewrap.base(ROOT)
        return bubblewrap.launch(settings, flags + shown, as_root=True)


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


def _flat(entries: Iterable[Entry]) -> list[bytes]:
    return [field for entry in entries for field in entry]


def _packed(fields: list[bytes]) -> bytes:
    return pack(fields)[HEADER:]
