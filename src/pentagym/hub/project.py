"""A package's metadata, read without running any of its code."""

import hashlib
import os
import tomllib
from dataclasses import dataclass
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError
from pentagym.environment.loading import ENTRY_POINTS

_NOT_SOURCE = ("__pycache__", "build", "dist", "runs", "venv")


@dataclass(frozen=True)
class Project:
    """A field is empty where only building the package would tell."""

    name: str
    version: str
    environments: list[str]
    requires: list[str]
    builds_with: str = ""


def from_distribution(package: Distribution) -> Project:
    environments = [point.name for point in package.entry_points.select(group=ENTRY_POINTS)]
    return Project(package.name, package.version, environments, list(package.requires or ()))


def from_folder(folder: Path, shown: str) -> Project:
    file = folder / "pyproject.toml"
    if not (file.is_file() or (folder / "setup.py").is_file()):
        raise InputError(
            f"There is no pyproject.toml in {shown}. `pentagym new` writes an example of one."
        )
    try:
        settings = tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
        project = settings.get("project", {})
        known = project and "dependencies" not in project.get("dynamic", ())
        return Project(
            _line(project.get("name", "")),
            _line(project.get("version", "")),
            [_line(name) for name in project.get("entry-points", {}).get(ENTRY_POINTS, ())],
            [*map(_line, project.get("dependencies", ()))]
            if known
            else ["what its build asks for"],
            _builder(settings.get("build-system", {}), folder),
        )
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot read the pyproject.toml in {shown}: {error}") from None


def folder_digest(folder: Path) -> str:
    """A revision for files that have no commit."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_source(name))
        for file in (Path(parent, name) for name in sorted(filter(_is_source, names))):
            if file.is_file() and os.access(file, os.R_OK):
                with file.open("rb") as stream:
                    content = hashlib.file_digest(stream, "sha256").digest()
                digest.update(bytes(file.relative_to(folder)) + b"\0" + content)
    return f"sha256:{digest.hexdigest()[:16]}"


def _is_source(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(".egg-info") or name in _NOT_SOURCE)


def _builder(system: dict[str, Any], folder: Path) -> str:
    text = system.get("build-backend", "setuptools")
    if requires := system.get("requires"):
        text += f" (installs {', '.join(requires)})"
    own = [name for name in ("setup.py", "hatch_build.py") if (folder / name).is_file()]
    if system.get("backend-path"):
        own.append("build backend")
    return _line(f"{text}, and its own {', '.join(own)}" if own else text)


def _line(value: Any) -> str:
    """A line break in untrusted metadata could fake a row of the plan that the user approves."""
    return " ".join(str(value).split())
