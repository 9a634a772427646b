"""Reads bridges/compat.toml. It is below the bridges, as the harness presets have pins too."""

import hashlib
import operator
import pkgutil
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

STAGES = ("tasks", "harness", "rollout", "reward", "trainer")
LEVELS = {"end to end": "ran end to end", "interface": "ran against its real interface"}
NOT_RUN = "not run here"

_COMPARISONS = {">=": operator.ge, "<": operator.lt, "==": operator.eq}
_RELEASE = re.compile(r"v?(\d{1,20}(?:\.\d{1,20})*)([-_.]?(?:a|b|c|rc|pre|dev))?", re.IGNORECASE)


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
        """By hand, since the base install does not have `packaging`."""
        bounds = re.findall(r"([<>=]+)([^,]+)", self.supported)
        release, final = _release(version)
        # A pre-release is before its release, yet `<` does not let it in either.
        return bool(release) and all(
            _COMPARISONS[sign]((release, final or sign == "<"), _release(bound))
            for sign, bound in bounds
        )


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
    """What NeMo Gym's makers say goes with one of its releases."""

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
        """Of all that a row's level depends on."""
        row = self.rows[name]
        needs = [self.environments[each] for each in row.environments]
        pins = [pin for each in needs for pin in (*each.install, *each.then)]
        words = [name, self.peers[row.peer].version, row.earns, *row.tests, *pins]
        return hashlib.sha256("\n".join(words).encode()).hexdigest()[:12]

    def pinned(self, package: str) -> list[str]:
        """Each version of it that the table names, or that a test's environment has."""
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
    return _release(one) == _release(other)


def parse(text: str) -> Table:
    raw = tomllib.loads(text)
    data = _filled(raw, {name: peer["version"] for name, peer in raw["peers"].items()})
    return Table(
        {name: Peer(**fields) for name, fields in data["peers"].items()},
        {name: Requirements(**fields) for name, fields in data["environments"].items()},
        {name: Row(**fields) for name, fields in data["rows"].items()},
        [Pairing(**fields) for fields in data["upstream"]],
        data["passed"],
    )


def _filled(value: Any, versions: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, versions) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, versions) for item in value]
    if isinstance(value, str):
        return re.sub(r"\{([\w.-]+)\}", lambda found: versions[found[1]], value)
    return value


def _release(version: str) -> tuple[list[int], bool]:
    """Its numbers without trailing zeros, and whether it is final rather than a pre-release."""
    if not (found := _RELEASE.match(version)):
        return [], False
    numbers = [int(part) for part in found[1].split(".")]
    while len(numbers) > 1 and not numbers[-1]:
        numbers.pop()
    return numbers, not found[2]
