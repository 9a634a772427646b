"""Start the server of an environment's folder, in a virtual environment of its own."""

import hashlib
import logging
import os
import platform
import re
import shutil
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pentagym.bridges.openenv.client import Server
from pentagym.bridges.openenv.outside import serve
from pentagym.bridges.server_process import ServerProcess, inherited
from pentagym.core import jsonio
from pentagym.core.errors import InputError, near_path
from pentagym.models.endpoint.address import Address
from pentagym.sandbox.outside_servers import check_runs_no_code
from pentagym.system import shared_venvs, threads

_OPENENV = ("openenv", "openenv-core")
_APP = re.compile(r"^app:\s*[\"']?(?:\w+\.)*?(server\.[\w.]+:\w+)", re.MULTILINE)
_SETTINGS = {"ENABLE_WEB_INTERFACE": "false", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@dataclass(frozen=True)
class Package:
    folder: Path

    @property
    def checkout(self) -> Path | None:
        """OpenEnv's repository, if it is in that. It is written for that copy of the library."""
        above = self.folder.parent.parent
        return above if (above / "src/openenv/__init__.py").is_file() else None

    @property
    def app(self) -> str:
        manifest = self.folder / "openenv.yaml"
        found = _APP.search(manifest.read_text(errors="replace")) if manifest.is_file() else None
        return found[1] if found else "server.app:app"

    def source(self) -> str:
        files = sorted([*self.folder.glob("models.py"), *self.folder.glob("server/**/*.py")])
        return "\n".join(file.read_text(errors="replace") for file in files)

    def digest(self) -> str:
        return hashlib.sha256(self.source().encode()).hexdigest()[:16]

    def requirements(self) -> list[str]:
        own = {Requirement(line) for line in _project(self.folder).get("dependencies", ())}
        others = {str(each) for each in own if canonicalize_name(each.name) not in _OPENENV}
        if self.checkout:
            return sorted(others.union(_project(self.checkout)["dependencies"]))
        return sorted(set(map(str, own)) | ({"openenv"} if len(others) == len(own) else set()))

    def check_safe(self) -> None:
        check_runs_no_code(self.folder.name, self.source(), "openenv")

    def install(self) -> Path:
        """A Python that has its requirements. Folders with the same ones share it."""
        python, requirements = self._base_python(), self.requirements()
        settings = _settings(self.folder).get("tool", {}).get("uv", {})
        overrides = settings.get("override-dependencies", [])
        key = hashlib.sha256(jsonio.dumps([python, requirements, overrides])).hexdigest()[:12]
        venv = shared_venvs.create(
            f"openenv-{key}", python, requirements, overrides=overrides, similar=["openenv-*"]
        )
        return venv / "bin/python"

    def _base_python(self) -> str:
        allowed, ours = _project(self.folder).get("requires-python", ""), platform.python_version()
        if ours not in SpecifierSet(allowed):
            if found := shared_venvs.find_python(allowed):
                return found
            logging.getLogger("pentagym").warning(
                "%s asks for Python %s, which is not installed. Trying %s.",
                *(self.folder.name, allowed, ours),
            )
        return str(Path(sys.executable).resolve())


def _settings(folder: Path) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    return tomllib.loads(file.read_text()) if file.is_file() else {}


def _project(folder: Path) -> dict[str, Any]:
    return dict(_settings(folder).get("project", {}))


def find_package(address: str) -> Package | None:
    """A folder, or a name in `envs/`. None for a URL, or for a host with no scheme."""
    if not address or "://" in address:
        return None
    places = [Path(address).expanduser(), Path("envs", address)]
    for place in places:
        if (place / "openenv.yaml").is_file() or (place / "server/app.py").is_file():
            return Package(place.resolve())
    if any(place.is_dir() for place in places):
        raise InputError(f"{address} is not an OpenEnv environment: it has no openenv.yaml.")
    if re.match(r"localhost(/|$)|[^/]+:\d|\w[\w-]*\.\w", address):
        return None
    hint = near_path(places[0]) or near_path(places[1]) or "A server's URL starts with http://."
    raise InputError(f"There is no folder {address}. {hint}")


class LocalServer(Server):
    """Its process ends with this object. It is started again if it dies, or in a pickled copy."""

    def __init__(self, package: Package, python: str | None, max_wait: float) -> None:
        package.check_safe()
        if python and not shutil.which(python):
            raise InputError(f"python={python} is not a program.")
        self._package, self._chosen = package, python
        self._python = Path(shutil.which(python) or "").absolute() if python else package.install()
        if unset := sorted(set(re.findall(r"\w+_API_KEY", package.source())) - set(os.environ)):
            self.hint = f"Its code names {', '.join(unset)}, which you have not set."
        self._process = ServerProcess(package.folder.name)
        super().__init__(self._start(), max_wait)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return LocalServer, (self._package, self._chosen, self.max_wait)

    async def ready(self) -> None:
        if not self._process.running or self.address.base_url != self._process.url:
            self.address = await threads.call(self._start)

    def _start(self) -> Address:
        folder, root = self._package.folder, self._package.checkout
        job = {
            "folder": str(folder),
            "app": self._package.app,
            "before": [str(root / "src")] if root else [],
            "after": [str(place) for place in (folder.parent, root) if place],
        }
        variables = inherited(self._package.source(), self._python) | _SETTINGS
        self._process.start([self._python, serve.__file__], job, folder, variables)
        return Address(self._process.url, self._process.token, route="/ws")
