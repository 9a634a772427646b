"""The virtual environment that runs a package on a release of verifiers."""

import logging
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from pentagym.bridges.requirements import digest_of, requirement
from pentagym.bridges.verifiers.packages import FROM_SOURCE, Package
from pentagym.core.errors import InputError
from pentagym.system import shared_venvs

# Later libraries break these releases and their packages, often only within a tool or a reward.
_EARLY, _LIBRARIES_UNTIL = SpecifierSet("<0.1.9", prereleases=True), "2026-01-01T00:00:00Z"


def python_for(release: str, package: Package) -> Path:
    """A Python with that verifiers, whichever the package asks for, and its other requirements."""
    wanted, python = requirements(release, package), _interpreter(package)
    own = release.startswith(FROM_SOURCE)

    def public(name: str) -> bool:
        """What verifiers itself brings is no private package."""
        return not own and shared_venvs.satisfies(_plain(release, python, package), [name])

    # uv reads the sources itself. Without them, such a name would come from the index, where it
    # may be a stranger's.
    if package.sources.keys() - (set() if own else {"verifiers"}):
        options = [f"--requirements={package.project}"]
        overrides = [] if own else [w for w in wanted if requirement(w).name == "verifiers"]
        key = [*wanted, package.sources_digest()]
        return _create(release, python, key, ["uv", *overrides], public, options, overrides)
    # Most packages need nothing that verifiers does not bring.
    if not own and shared_venvs.satisfies(found := _plain(release, python, package), wanted):
        return found / "bin/python"
    return _create(release, python, wanted, wanted, public)


def _plain(release: str, python: str, package: Package) -> Path:
    """The environment that has only verifiers."""
    wanted = requirements(release, Package(package.entry))
    return _create(release, python, wanted, wanted, lambda name: True).parents[1]


def _create(
    release: str,
    python: str,
    key: Sequence[str],
    wanted: Sequence[str],
    public: Callable[[str], bool],
    options: Sequence[str] = (),
    overrides: Sequence[str] = (),
) -> Path:
    until = _LIBRARIES_UNTIL if not release.startswith(FROM_SOURCE) and release in _EARLY else ""
    digest = digest_of(
        *key, sys.base_prefix if python == sys.executable else python, *filter(None, [until])
    )
    similar = (f"verifiers-{release}-*", "verifiers-*")
    name = f"verifiers-{release}-{digest}"
    return (
        shared_venvs.create(name, python, wanted, options, overrides, similar, until, public)
        / "bin/python"
    )


def requirements(release: str, package: Package) -> list[str]:
    # Without uv, verifiers' harnesses would download an installer for it and run that.
    wanted, extras = {"uv"}, set[str]()
    own = release.startswith(FROM_SOURCE)
    for line in package.requires:
        found = requirement(line)
        if found.name == "pentagym":
            raise InputError("It depends on Pentagym, so run it directly: see `pentagym add`.")
        if found.name != "verifiers" or own:
            wanted.add(line.strip())
        elif found.marker is None or found.marker.evaluate():
            extras |= found.extras
    if not own:
        wanted.add(f"verifiers[{','.join(sorted(extras))}]=={release}".replace("[]", ""))
        # These releases, and packages of their time, count on the httpx that openai used to bring.
        if Version(release) < Version("0.1.14"):
            wanted.add("openai<3")
    return sorted(wanted)


def _interpreter(package: Package) -> str:
    allowed = SpecifierSet(package.python) & ("==3.12.*" if package.needs_newer_python() else "")
    if allowed.contains(ours := platform.python_version(), prereleases=True):
        return sys.executable
    if found := shared_venvs.find_python(str(allowed)):
        return found
    logging.getLogger("pentagym").warning(
        "%s asks for Python %s, which is not on PATH, so it runs on %s.",
        *(package.module, allowed, ours),
    )
    return sys.executable
