"""The compatibility table, bridges/compat.toml: the versions of other projects that are tested.

This module is below the bridges because the agent presets take their pins from the table too.
"""

import hashlib
import pkgutil
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packaging.version import Version

STAGES = ("tasks", "harness", "rollout", "reward", "trainer")
LEVELS = {"end to end": "ran end to end", "interface": "ran against its real interface"}
NOT_RUN = "not run here"


@dataclass(frozen=True)
class Peer:
    system: str
    version: str
    package: str = ""
    supported: str = ""
    own_copy: bool = False
    extra: str = ""
    also: Sequence[str] = ()

    def supports(self, version: str) -> bool:
        from packaging.specifiers import SpecifierSet

        found = _version(version)
        return found is not None and SpecifierSet(self.supported).contains(found, prereleases=True)


@dataclass(frozen=True)
class Requirements:
    folder: str
    install: Sequence[str]
    then: Sequence[str] = ()


@dataclass(frozen=True)
class Row:
    peer: str
    stages: Sequence[str]
    direction: str
    note: str
    variant: str = ""
    environments: Sequence[str] = ()
    tests: Sequence[str] = ()
    earns: str = ""


@dataclass(frozen=True)
class Pairing:
    """What NeMo Gym's maintainers say works with one of its releases."""

    pairs_with: str
    gym: str | None = None
    recipe: str | None = None


@dataclass(frozen=True)
class Table:
    peers: Mapping[str, Peer]
    environments: Mapping[str, Requirements]
    rows: Mapping[str, Row]
    upstream: Sequence[Pairing]
    passed: Mapping[str, Mapping[str, str]]

    def digest(self, name: str) -> str:
        """A hash of everything that a row's level depends on."""
        row = self.rows[name]
        needs = [self.environments[each] for each in row.environments]
        pins = [pin for each in needs for pin in (*each.install, *each.then)]
        parts = [name, self.peers[row.peer].version, row.earns, *row.tests, *pins]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]

    def pinned(self, package: str) -> list[str]:
        """Each version of the package that the table names or that a test environment pins."""
        found = [peer.version for peer in self.peers.values() if peer.package == package]
        for needs in self.environments.values():
            pins = (
                word.partition("==") for word in " ".join([*needs.install, *needs.then]).split()
            )
            found += [version for name, _, version in pins if name == package and version]
        return list(dict.fromkeys(found))


@cache
def table() -> Table:
    return parse((pkgutil.get_data("pentagym", "bridges/compat.toml") or b"").decode())


def version_of(peer: str) -> str:
    return table().peers[peer].version


def same_release(one: str, other: str) -> bool:
    """A build such as 2.1+cpu or 2.1.post1 counts as its release, but a pre-release does not."""
    a, b = _version(one), _version(other)
    if a is None or b is None:
        return False
    return a.is_prerelease == b.is_prerelease and _version(a.base_version) == _version(
        b.base_version
    )


def parse(text: str) -> Table:
    raw = tomllib.loads(text)
    data = _with_versions(raw, {name: peer["version"] for name, peer in raw["peers"].items()})
    return Table(
        {name: Peer(**fields) for name, fields in data["peers"].items()},
        {name: Requirements(**fields) for name, fields in data["environments"].items()},
        {name: Row(**fields) for name, fields in data["rows"].items()},
        [Pairing(**fields) for fields in data["upstream"]],
        data["passed"],
    )


def _with_versions(value: Any, versions: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_versions(item, versions) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_versions(item, versions) for item in value]
    if isinstance(value, str):
        return re.sub(r"\{([\w.-]+)\}", lambda found: versions[found[1]], value)
    return value


def _version(text: str) -> "Version | None":
    from packaging.version import Version

    try:
        return Version(text)
    except ValueError:
        return None
