"""Find a verifiers package's module without running it, and build a Python that can run it.

Start at `locate`, then `python_for`.
"""

import ast
import hashlib
import os
import re
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pentagym.core.errors import InputError
from pentagym.system import install
from pentagym.system.peers import version_of

VERSIONS = {"current": version_of("verifiers"), "legacy": version_of("verifiers-legacy")}
"""The release that runs each generation of package. Each key names a module in `outside`."""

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

    @property
    def path(self) -> Path:
        return self.entry.parent if self.entry.name == "__init__.py" else self.entry

    @property
    def module(self) -> str:
        return self.path.name.removesuffix(".py")

    def digest(self) -> str:
        return _folder_digest(self.path, ".py")

    def generation(self) -> str:
        """The key in VERSIONS of the API that it is written for."""
        names, exported = _module_names(self.entry)
        if "load_environment" in names and not any(n.endswith("Taskset") for n in exported):
            return "legacy"
        if "*" in names and any(
            "load_environment" in _module_names(file)[0] for file in _files(self.path, ".py")
        ):
            return "legacy"
        if "__all__" in names:
            return "current"
        raise InputError(
            f"{self.entry} has neither a load_environment function nor a task set in __all__."
        )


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


def python_for(version: str, requires: Sequence[str]) -> Path:
    """A Python with that verifiers and these requirements, whichever verifiers they ask for."""
    wanted = requirements(version, requires)
    name = f"verifiers-{version}-{_digest(*wanted, sys.base_prefix)}"
    return install.virtual_environment(name, sys.executable, wanted) / "bin" / "python"


def requirements(version: str, requires: Sequence[str]) -> list[str]:
    # Without uv, verifiers' harnesses would download an installer for it and run that.
    wanted = {f"verifiers=={version}", "uv"}
    for line in requires:
        name, extras, _ = split(line)
        if name == "pentagym":
            raise InputError("It depends on Pentagym, so run it directly: see `pentagym add`.")
        marker = "".join(line.partition(";")[1:])
        wanted.add(f"verifiers{extras}=={version}{marker}" if name == "verifiers" else line.strip())
    return sorted(wanted)


def split(requirement: str) -> tuple[str, str, str]:
    """Its canonical name, its extras in brackets, and the versions or "@ URL" that it allows."""
    try:
        found = Requirement(requirement.strip())
    except ValueError:
        raise InputError(f"{requirement!r:.80} is not a requirement.") from None
    # The extras stay as written, because they are hashed into the name of a folder in the cache.
    extras = (
        requirement[requirement.index("[") : requirement.index("]") + 1] if found.extras else ""
    )
    allowed = f"@ {found.url}" if found.url else str(found.specifier)
    return canonicalize_name(found.name), extras, allowed


def _unpacked(requirement: str, revision: str = "") -> Path:
    """A folder in the cache that holds this package without its dependencies."""

    def unpack(folder: Path) -> None:
        options = ("--no-deps", f"--target={folder}")
        install.install_packages(Path(sys.executable), [requirement], *options)

    return install.installed(f"verifiers-package-{_digest(requirement, revision)}", unpack)


def _digest(*words: str) -> str:
    text = "\0".join([*words, sys.implementation.cache_tag])
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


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
            return _built(folder)
        name, requires = project.get("name", ""), project.get("dependencies", [])
        if not isinstance(requires, list) or not all(isinstance(t, str) for t in [name, *requires]):
            raise ValueError("the name must be text, and the dependencies a list of texts")
        _check_sources(requires, tables.get("tool", {}).get("uv", {}).get("sources", {}))
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    return Package(_entry(folder, name), tuple(requires))


def _check_sources(requires: list[str], sources: dict[str, object]) -> None:
    """The installer would take such a name from the index, where it may be a stranger's."""
    elsewhere = {canonicalize_name(name) for name in sources} - {"verifiers"}
    for name, _, allowed in map(split, requires):
        if name in elsewhere and not allowed.startswith("@"):
            raise InputError(
                f"It takes {name} from [tool.uv.sources], which is not read. Write that "
                f'dependency as "{name} @ URL", or remove the source to use the index.'
            )


def _built(path: Path) -> Package:
    return _installed(_unpacked(str(path), _folder_digest(path, "")))


def _installed(folder: Path) -> Package:
    (found,) = distributions(path=[str(folder)])
    requires = [line for line in found.requires or () if not re.search(r";.*\bextra\b", line)]
    return Package(_entry(folder, found.name), tuple(requires))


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
