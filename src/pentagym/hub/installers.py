"""The commands of pip and of uv, set up so that neither fetches a package named pentagym.

Pentagym is not on PyPI. Whatever an index holds under that name is a stranger's, and an
environment, one of its dependencies or its build could each ask for it.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pentagym.core.errors import InputError

_NO_VERSION = "pentagym<0"


@dataclass(frozen=True)
class Command:
    words: list[str]
    env: dict[str, str] = field(default_factory=dict)


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name) if name else None
    except importlib.metadata.PackageNotFoundError:
        return None


class Pip:
    # With -P, a pip.py in the working folder, which may be the source, is not what runs.
    _PIP = (sys.executable, "-P", "-m", "pip")

    def __init__(self, work: Path) -> None:
        version = installed_version("pentagym")
        # The installed copy meets this, and pip never looks further for the same version.
        self._ours = _file(work / "ours.txt", f"pentagym=={version}" if version else _NO_VERSION)
        self._never = _file(work / "never.txt", _NO_VERSION).as_uri()

    def unpack(self, requirement: str, target: Path) -> Command:
        options = ["--no-deps", "--only-binary=:all:", "--no-compile", f"--target={target}"]
        return Command([*self._PIP, "install", *options, "--", requirement])

    def build(self, folder: Path, out: Path) -> Command:
        # Older releases of pip take a build's constraints from the first, newer from the second.
        env = self._for_builds("PIP_CONSTRAINT") | self._for_builds("PIP_BUILD_CONSTRAINT")
        return Command([*self._PIP, "wheel", "--no-deps", f"--wheel-dir={out}", str(folder)], env)

    def install(self, target: str) -> Command:
        words = [*self._PIP, "install", f"--constraint={self._ours}", target]
        return Command(words, self._for_builds("PIP_BUILD_CONSTRAINT"))

    def replace(self, target: str) -> Command:
        return Command([*self._PIP, "install", "--force-reinstall", "--no-deps", target])

    def _for_builds(self, variable: str) -> dict[str, str]:
        return {variable: f"{os.environ.get(variable, '')} {self._never}".strip()}


class Uv:
    def __init__(self, work: Path) -> None:
        python = f"--python={sys.executable}"
        self._install = ["uv", "pip", "install", python]
        self._build = ["uv", "build", python, "--wheel", "--no-sources"]
        # An override whose marker is never true removes a requirement wherever it appears.
        self._dropped = _file(work / "dropped.txt", "pentagym; sys_platform == 'never'")
        self._never = f"--build-constraint={_file(work / 'never.txt', _NO_VERSION)}"

    def unpack(self, requirement: str, target: Path) -> Command:
        options = ["--no-deps", "--only-binary=:all:", f"--target={target}"]
        return Command([*self._install, *options, "--", requirement])

    def build(self, folder: Path, out: Path) -> Command:
        return Command([*self._build, self._never, f"--out-dir={out}", str(folder)])

    def install(self, target: str) -> Command:
        return Command([*self._install, f"--override={self._dropped}", self._never, target])

    def replace(self, target: str) -> Command:
        return Command([*self._install, "--reinstall", "--no-deps", target])


Installer = Pip | Uv


def choose(work: Path) -> Installer:
    if importlib.util.find_spec("pip"):
        return Pip(work)
    if shutil.which("uv"):
        return Uv(work)
    raise InputError(
        f"This Python has no pip, and uv is not on PATH. Run: {sys.executable} -m ensurepip"
    )


def _file(path: Path, line: str) -> Path:
    path.write_text(f"{line}\n")
    return path
