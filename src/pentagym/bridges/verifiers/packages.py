"""Find a verifiers package's module and requirements, without running it. Start at `locate`."""

import ast
import hashlib
import json
import os
import re
import sys
import tomllib
import warnings
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pentagym.bridges.requirements import digest_of, requirement
from pentagym.core.errors import InputError
from pentagym.system import install

FROM_SOURCE = "source-"
"""Starts the name of a verifiers that a package takes from a repository or a URL."""

_PINNED = re.compile(r"[A-Za-z0-9][\w.-]*==[\w.!+-]+")
_URL = re.compile(r"(git\+\w+|https?)://\S+")
_NOT_MODULES = ("setup", "conftest", "tests", "test")
_NOT_SOURCE = ("__pycache__", "build", "outputs", "runs", "venv")
_ADDRESS_FORMS = (
    "Give a folder, a .py or .whl file, NAME==VERSION, or a git+https:// URL. To get the folder "
    "of one from the Environments Hub, run `prime env pull OWNER/NAME`."
)


@dataclass(frozen=True)
class Package:
    entry: Path
    """Its NAME.py or NAME/__init__.py."""
    requires: tuple[str, ...] = ()
    python: str = ""
    """The versions of Python that it allows."""
    locked: str | None = None
    """The release of verifiers in its uv.lock."""
    project: Path | None = None
    """Its pyproject.toml."""
    sources: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Its [tool.uv.sources], by canonical name."""

    @property
    def path(self) -> Path:
        return self.entry.parent if self.entry.name == "__init__.py" else self.entry

    @property
    def module(self) -> str:
        return self.path.name.removesuffix(".py")

    def digest(self) -> str:
        return _folder_digest(self.path, ".py")

    def source_text(self) -> str:
        return "\n".join(file.read_text("utf-8", "replace") for file in _files(self.path, ".py"))

    def needs_newer_python(self) -> bool:
        """Whether it has the f-strings of Python 3.12, which authors use without knowing."""
        for file in _files(self.path, ".py") if sys.version_info < (3, 12) else ():
            try:
                with warnings.catch_warnings(action="ignore"):
                    ast.parse(file.read_bytes())
            except (SyntaxError, ValueError) as error:
                if str(error).startswith("f-string"):
                    return True
        return False

    def generation(self) -> str:
        """The API that it is written for, which names a module in `outside`."""
        names, exported = _module_names(self.entry)
        if any(name.endswith("Taskset") for name in exported):
            return "current"
        if "load_environment" in names or self._submodules_that_load():
            return "legacy"
        if "__all__" in names:
            return "current"
        raise InputError(
            f"{self.entry} has neither a load_environment function nor a task set in __all__."
        )

    def loader(self) -> str:
        """The module that has its `load_environment` or its task set."""
        names, _ = _module_names(self.entry)
        if self.generation() == "current" or names & {"load_environment", "*"}:
            return self.module
        first, *others = found = self._submodules_that_load()
        if others:
            raise InputError(
                f"It has a load_environment in each of {', '.join(found)}. Import one in "
                f"{self.entry}."
            )
        return first

    def verifiers_allowed(self) -> SpecifierSet:
        return SpecifierSet(",".join(filter(None, (str(r.specifier) for r in self._verifiers()))))

    def verifiers_source(self) -> str | None:
        """A path is not such a source: it is the checkout that the package once lay in."""
        urls = [wanted.url for wanted in self._verifiers() if wanted.url]
        remote = [s for s in self.sources.get("verifiers", ()) if s.keys() & {"git", "url"}]
        return FROM_SOURCE + digest_of(*urls, json.dumps(remote)) if urls or remote else None

    def sources_digest(self) -> str:
        """Covers all that decides what its sources install."""
        assert self.project is not None
        others = (s for name, given in self.sources.items() if name != "verifiers" for s in given)
        paths = [(self.project.parent / s["path"]).resolve() for s in others if "path" in s]
        contents = (f"{path}:{_folder_digest(path, '')}" for path in paths)
        return digest_of(self.project.read_text("utf-8-sig"), *contents)

    def _verifiers(self) -> list[Requirement]:
        found = (r for r in map(requirement, self.requires) if r.name == "verifiers")
        return [r for r in found if r.marker is None or r.marker.evaluate()]

    def _submodules_that_load(self) -> list[str]:
        defines = re.compile(rb"^def load_environment\(", re.MULTILINE)
        files = (f for f in _files(self.path, ".py") if defines.search(f.read_bytes()))
        parts = (file.relative_to(self.path.parent).with_suffix("").parts for file in files)
        return [".".join(each).removesuffix(".__init__") for each in parts]


def locate(address: str) -> Package:
    if _URL.fullmatch(address) or _PINNED.fullmatch(address):
        return _installed(_unpacked(address))
    # The second is where `vf-init` puts a package. A bare name is never looked up in an index:
    # the Hub's names are not an index's, where the same one may be a stranger's.
    places = [Path(address).expanduser(), Path("environments", address.replace("-", "_"))]
    try:
        for path in (place.resolve() for place in places if address and place.exists()):
            return _folder(path) if path.is_dir() else _file(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    raise InputError(f"There is no such folder or file. {_ADDRESS_FORMS}")


def _unpacked(address: str, revision: str = "") -> Path:
    """A folder in the cache that holds this package without its dependencies."""

    def unpack(folder: Path) -> None:
        options = ("--no-deps", f"--target={folder}")
        install.install_packages(Path(sys.executable), [address], *options)

    return install.installed(f"verifiers-package-{digest_of(address, revision)}", unpack)


def _file(path: Path) -> Package:
    if path.suffix == ".py":
        return Package(path)
    if path.name.endswith((".whl", ".tar.gz")):
        return _built(path)
    raise InputError(f"That is not a package. {_ADDRESS_FORMS}")


def _folder(folder: Path) -> Package:
    """The package runs in place, as under verifiers' own editable install."""
    file = folder / "pyproject.toml"
    if not file.is_file():
        if (folder / "setup.py").is_file():
            return _built(folder)
        entry = folder / "__init__.py"
        return Package(entry if entry.is_file() else _entry(folder, folder.name))
    try:
        tables = tomllib.loads(file.read_text("utf-8-sig"))
        project = tables.get("project", {})
        if not project or "dependencies" in project.get("dynamic", ()):
            return replace(_built(folder), project=file, sources=_sources(tables))
        name, requires = project.get("name", ""), project.get("dependencies", [])
        if not isinstance(requires, list) or not all(isinstance(t, str) for t in [name, *requires]):
            raise ValueError("the name must be text, and the dependencies a list of texts")
        python, sources = str(SpecifierSet(project.get("requires-python", ""))), _sources(tables)
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    return Package(_entry(folder, name), tuple(requires), python, _locked(folder), file, sources)


def _sources(tables: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    given = tables.get("tool", {}).get("uv", {}).get("sources", {})
    return {
        canonicalize_name(name): [{**each} for each in (one if isinstance(one, list) else [one])]
        for name, one in given.items()
    }


def _locked(folder: Path) -> str | None:
    file = folder / "uv.lock"
    text = file.read_text("utf-8", "replace") if file.is_file() else ""
    found = re.search(r'^name = "verifiers"\nversion = "(.+)"', text, re.MULTILINE)
    return found[1] if found else None


def _built(path: Path) -> Package:
    return _installed(_unpacked(str(path), _folder_digest(path, "")))


def _installed(folder: Path) -> Package:
    (found,) = distributions(path=[str(folder)])
    requires = [line for line in found.requires or () if not re.search(r";.*\bextra\b", line)]
    python = "".join(found.metadata.get_all("Requires-Python") or ())
    return Package(_entry(folder, found.name), tuple(requires), python)


def _entry(folder: Path, project: str) -> Path:
    """The module that is named after the project, as verifiers expects, or else the only one."""
    found = {
        Package(entry).module: entry
        for pattern in ("*.py", "*/__init__.py", "src/*.py", "src/*/__init__.py")
        for entry in folder.glob(pattern)
        if not entry.name.startswith(".") and Package(entry).module not in _NOT_MODULES
    }
    wanted = re.sub(r"[-.]", "_", project)
    for name in (wanted, wanted.lower(), *(found if len(found) == 1 else ())):
        if name in found:
            return found[name]
    raise InputError(f"{folder} has no {wanted}.py or {wanted}/__init__.py.")


def _module_names(file: Path) -> tuple[set[str], set[str]]:
    """The names that a module defines or imports, and those in its `__all__`."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError) as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    names, exported = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            exported |= set(re.findall(r"\w+", ast.unparse(node.value)))
    return names, exported


def _files(path: Path, suffix: str) -> list[Path]:
    if path.is_file():
        return [path]
    files = []
    for parent, folders, names in os.walk(path):
        folders[:] = [f for f in folders if "." not in f and f not in _NOT_SOURCE]
        files += [Path(parent, n) for n in names if n.endswith(suffix) and not n.startswith(".")]
    return sorted(filter(Path.is_file, files))


def _folder_digest(path: Path, suffix: str) -> str:
    digest = hashlib.sha256()
    for file in _files(path, suffix):
        digest.update(bytes(file.relative_to(path)) + b"\0" + file.read_bytes())
    return digest.hexdigest()[:16]
