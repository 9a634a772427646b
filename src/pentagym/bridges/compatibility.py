"""The report of `pentagym compat`: the table's claims, and the packages installed here."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from pentagym.core.version import __version__
from pentagym.system import peers

DIRECTIONS = {"in": "theirs in ours", "out": "ours in theirs"}
UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Claim:
    system: str
    peer: str
    stages: list[str]
    direction: str
    pentagym_version: str | None
    """The version of Pentagym that passed the tests."""
    peer_version: str
    tests: list[str]
    level: str
    reason: str | None
    """Why it was not run."""
    note: str | None
    """What ran, and what did not."""

    @property
    def files(self) -> list[str]:
        names = (test.partition("::")[0] for test in self.tests if not test.startswith("!"))
        return [f"compat/{name}" for name in dict.fromkeys(names)]


@dataclass(frozen=True)
class Installed:
    package: str
    version: str
    pinned: list[str]
    supported: str | None
    status: str


@dataclass(frozen=True)
class Report:
    pentagym_version: str
    rows: list[Claim]
    upstream_claims: list[peers.Pairing]
    installed: list[Installed]


def report() -> Report:
    table = peers.table()
    return Report(__version__, claims(table), list(table.upstream), list(_installed(table)))


def claims(table: peers.Table) -> list[Claim]:
    return [_claim(table, name) for name in table.rows]


def _claim(table: peers.Table, name: str) -> Claim:
    row, passed = table.rows[name], table.passed.get(name, {})
    is_current = bool(row.tests) and passed.get("of") == table.digest(name)
    reason = row.note
    if row.tests:
        since = " since its pins or tests changed" if passed else ""
        reason = f"`make compat PEER={row.peer}` has not passed{since}."
    return Claim(
        system=f"{table.peers[row.peer].system} {row.variant}".strip(),
        peer=row.peer,
        stages=list(row.stages),
        direction=DIRECTIONS[row.direction],
        pentagym_version=passed["pentagym"] if is_current else None,
        peer_version=table.peers[row.peer].version,
        tests=list(row.tests),
        level=peers.LEVELS[row.earns] if is_current else peers.NOT_RUN,
        reason=None if is_current else reason,
        note=row.note if is_current else None,
    )


def _installed(table: peers.Table) -> Iterator[Installed]:
    """Read only metadata: importing a trainer can take a minute, or need a GPU."""
    # Of a package's entries, the first is its current release.
    current: dict[str, peers.Peer] = {}
    for peer in table.peers.values():
        if peer.package:
            current.setdefault(peer.package, peer)
    for package, peer in current.items():
        try:
            version = metadata.version(package) or "unknown"
        except metadata.PackageNotFoundError:
            continue
        pinned = table.pinned(package)
        status = _status(peer, version, pinned)
        yield Installed(package, version, pinned, peer.supported or None, status)


def _status(peer: peers.Peer, version: str, pinned: list[str]) -> str:
    if peer.own_copy:
        return "unused"
    if any(peers.same_release(version, each) for each in pinned):
        return "pinned"
    return UNSUPPORTED if peer.supported and not peer.supports(version) else "untested"
