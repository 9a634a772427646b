"""Find the release of verifiers that a package was written for.

Releases differ in ways that change a reward without any error, such as whether a message is a dict.
So the newest that a package allows is not a safe choice. Start at `choose`.
"""

import hashlib
import json
import logging
import re
from collections.abc import Callable
from contextlib import closing, suppress

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from pentagym.bridges.pipes import Child, Problem
from pentagym.bridges.verifiers.packages import Package
from pentagym.core.errors import InputError
from pentagym.system.install import cache_folder
from pentagym.system.peers import version_of

CURRENT, LAST_LEGACY = version_of("verifiers"), version_of("verifiers-legacy")
LEGACY = (
    *("0.1.2.post1", "0.1.3.post0", "0.1.4", "0.1.5.post0", "0.1.6.post0", "0.1.7.post0"),
    *("0.1.8.post2", "0.1.9.post3", "0.1.10", "0.1.11", "0.1.12", "0.1.14", "0.2.1", LAST_LEGACY),
)
"""The releases that are tried for a package with `load_environment`, unless it names another."""

# The last release before each change that broke packages.
_FALLBACKS = ("0.1.3.post0", "0.1.5.post0", "0.1.7.post0", "0.1.8.post2", "0.1.10", LAST_LEGACY)
_BEFORE_0_1_8 = re.compile(
    r"""def is_completed\(\s*self,\s*messages|state(\[|\.get\()["']responses"""
)
# Errors that another release may not have. A missing key or download must never change the choice.
_MISMATCH = re.compile(
    r"^(?:(?:Import|ModuleNotFound|Attribute|Type|NotImplemented)Error|KeyError: '[a-z])"
    r"|No solution found"
)
_NO_KEY = re.compile(r"\b[A-Z_]+_API_KEY\b|\bAuth\w*Error\b")
_TRIAL_SECONDS = 300
_CHOOSE = "To choose a release yourself, pass --arg verifiers=VERSION."

log = logging.getLogger("pentagym")


def choose(
    package: Package, chosen: str | None, arguments: dict[str, str], start: Callable[[str], Child]
) -> str:
    """The first candidate that passes a trial. `start` runs the package on a release."""
    releases = candidates(package, chosen)
    if package.generation() == "current":
        return releases[0]
    key = json.dumps([package.digest(), package.requires, arguments, releases, chosen])
    record = cache_folder() / "verifiers-trials" / hashlib.sha256(key.encode()).hexdigest()[:24]
    with suppress(OSError):
        if (known := record.read_text()) in releases:
            return known
    release, fault = _search(releases, start, insist=chosen is not None)
    if fault:
        log.warning("%s failed a trial on verifiers %s: %s", package.module, release, fault)
    else:
        with suppress(OSError):  # in a cache that is read-only, the trial is repeated
            record.parent.mkdir(exist_ok=True)
            record.write_text(release)
    return release


def candidates(package: Package, chosen: str | None = None) -> list[str]:
    """The releases to try, the likeliest first."""
    current = package.generation() == "current"
    span = f"=={CURRENT}" if current else f">={LEGACY[0]},<={LAST_LEGACY}"
    runs = SpecifierSet(span, prereleases=True)
    rule = f"{'a task set' if current else 'load_environment'} runs here on verifiers{span}"
    if chosen is not None:
        if not _is_in(chosen, runs):
            raise InputError(f"verifiers={chosen:.40} cannot be used: {rule}.")
        return [str(Version(chosen))]
    if source := package.verifiers_source():
        return [source]
    allowed = package.verifiers_allowed()
    named = [s.version for s in allowed if s.operator in ("==", "===", "<=")]
    known = [package.locked or "", *([CURRENT] if current else LEGACY), *named]
    found = sorted({v for v in known if _is_in(v, runs & allowed)}, key=Version)
    if not found:
        raise InputError(f"It asks for verifiers{allowed}, but {rule}. {_CHOOSE}")
    if package.locked and package.locked in found:
        first = package.locked
    elif any(s.operator in (">=", ">", "~=", "==") for s in allowed):
        first = found[0]  # `vf-init` writes its own release as the lower bound
    else:
        early = [v for v in found if Version(v) < Version("0.1.8")]
        first = early[-1] if early and _BEFORE_0_1_8.search(package.source_text()) else found[-1]
    others = [v for v in found if v != first and (v in _FALLBACKS or v == found[-1])]
    newer = [v for v in others if Version(v) > Version(first)]
    return [first, *newer, *(v for v in reversed(others) if v not in newer)]


def _is_in(version: str, allowed: SpecifierSet) -> bool:
    try:
        return allowed.contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def _search(releases: list[str], start: Callable[[str], Child], insist: bool) -> tuple[str, str]:
    """A release, and what went wrong in its trial, if anything."""
    faults: dict[str, list[str]] = {}
    usable = []
    for release in releases:
        try:
            fault, certain = _trial(start(release))
        except (Problem, InputError) as error:
            faults.setdefault(str(error), []).append(release)
            if _MISMATCH.search(str(error)):
                continue
            raise InputError(_listed(faults)) from None
        if not fault:
            return release, ""
        faults.setdefault(fault, []).append(release)
        if _NO_KEY.search(fault) and not insist:
            raise InputError(_listed(faults))
        if insist or not certain:
            usable.append((release, fault))
    if usable:  # the trial's meaningless reply may have caused the error, and a real one shows too
        return usable[0]
    raise InputError(f"It works on no release that it allows. {_listed(faults)} {_CHOOSE}")


def _trial(child: Child) -> tuple[str, bool]:
    """In a process of its own, so that no state of the trial reaches a real rollout."""
    with closing(child):
        process = child.running()
        process.ask("loaded").result()
        try:
            fault, certain = process.ask("trial").result(_TRIAL_SECONDS)
        except TimeoutError:
            return f"it did not end in {_TRIAL_SECONDS} s", False
        except Problem as problem:
            return str(problem), False
    return fault, certain


def _listed(faults: dict[str, list[str]]) -> str:
    return " ".join(f"On verifiers {', '.join(on)}: {f.rstrip('.')}." for f, on in faults.items())
