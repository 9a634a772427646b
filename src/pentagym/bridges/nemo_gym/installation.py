"""NeMo Gym on this machine, installed or checked out: its configs, and a Python for a server."""

import hashlib
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pentagym.bridges.nemo_gym.config import Lacks, Refused
from pentagym.core.errors import InputError, did_you_mean
from pentagym.system import install, process

_PYTHONS = ("python3.13", "python3.14")


@dataclass(frozen=True)
class Installation:
    root: Path
    """The folder that holds `nemo_gym`: a checkout, or an environment's site-packages."""
    python: Path | None
    """None for a checkout that has no environment of its own."""

    @property
    def roots(self) -> list[Path]:
        """Where Gym looks for servers, configs and rows, in its order."""
        extra = filter(None, os.environ.get("NEMO_GYM_EXTRA_ROOTS", "").split(os.pathsep))
        return list(dict.fromkeys([*(Path(e).absolute() for e in extra), Path.cwd(), self.root]))

    def server_folder(self, name: str, kind: str = "resources_servers") -> Path:
        for root in self.roots:
            folder = root / kind / name
            if (folder / "requirements.txt").is_file() or (folder / "pyproject.toml").is_file():
                return folder
        raise InputError(f"{self.root} has no {kind}/{name}.")

    def config_file(self, name: str) -> Path:
        """`name` is a server, `SERVER/CONFIG`, a benchmark, or a folder of `environments`."""
        server, _, config = name.rpartition("/")
        places = [f"resources_servers/{server or config}/configs/{config}.yaml"]
        places += [] if server else [f"resources_servers/{name}/configs/*.yaml"]
        places += [f"{kind}/{name}/config.yaml" for kind in ("benchmarks", "environments")]
        places += [f"benchmarks/{name}.yaml", f"{name}/config.yaml"]
        for place in places:
            for root in self.roots:
                if len(found := sorted(root.glob(place))) == 1:
                    return found[0]
                if found:
                    names = ", ".join(f"{name}/{path.stem}" for path in found)
                    raise InputError(f"{name} has several configs. Name one of: {names}.")
        kinds = ("resources_servers", "benchmarks", "environments")
        known = (path.name for kind in kinds for path in self.root.glob(f"{kind}/*/"))
        hint = did_you_mean(name, known)
        raise InputError(f"The NeMo Gym in {self.root} has no {name}. {hint}".rstrip())

    def interpreter(self, chosen: str | None) -> Path:
        """One that has Gym's dependencies. For a bare checkout, they are installed in the cache."""
        if self.python is not None:
            return self.python
        project = tomllib.loads((self.root / "pyproject.toml").read_text())["project"]
        wanted = SpecifierSet(project.get("requires-python", ""))
        problems = []
        for name in [chosen] if chosen else _PYTHONS:
            version, path = _probe(name)
            if version and wanted.contains(version):
                return _environment("nemo-gym", Path(path).resolve(), project["dependencies"])
            problems.append(f"{name} is {version}" if version else f"{name} cannot be run")
        raise InputError(
            f"{self.root} needs Python {wanted}, but {' and '.join(problems)}. Name one with "
            "--arg python=PATH, or run `uv sync` in that folder."
        )


def _probe(python: str) -> tuple[str, str]:
    """Its version and real path, or blanks. A name on PATH may be a version manager's stub."""
    ask = "import sys; print('%d.%d.%d' % sys.version_info[:3], sys.executable)"
    try:
        answer = process.run([Path(python).expanduser(), "-I", "-c", ask])
    except (process.ProgramFailed, OSError):
        return "", ""
    version, _, path = os.fsdecode(answer).strip().partition(" ")
    return version, path


def find_gym(given: str | Path | None) -> Installation | None:
    """`given`, the working folder, this Python's packages, or those of the `gym` on PATH."""
    if given is not None:
        if (found := _at(Path(given).expanduser().absolute())) is None:
            raise InputError(
                f"gym={given} is neither a checkout of NeMo Gym nor a virtual environment with it."
            )
        return found
    if found := _at(Path.cwd()):
        return found
    if (spec := importlib.util.find_spec("nemo_gym")) and spec.origin:
        return Installation(Path(spec.origin).parents[1], Path(sys.executable))
    command = shutil.which("gym")
    return _at(Path(command).resolve().parents[1]) if command else None


def _at(folder: Path) -> Installation | None:
    if (folder / "nemo_gym").is_dir() and (folder / "pyproject.toml").is_file():
        python = folder / ".venv" / "bin" / "python"
        return Installation(folder, python if python.exists() else None)
    for package in folder.glob("lib/python*/site-packages/nemo_gym"):
        return Installation(package.parent, folder / "bin" / "python")
    return _at(folder.parent) if folder.name == ".venv" else None


def requirements_of(server: Path) -> list[str]:
    """What a server needs besides Gym."""
    return [line for line in _declared(server) if line and not _is_gym(line)]


def _declared(server: Path) -> Iterator[str]:
    if (listed := server / "requirements.txt").is_file():
        for line in listed.read_text().splitlines():
            yield re.sub(r"(^|\s)#.*", "", line).strip()
        return
    declared = tomllib.loads((server / "pyproject.toml").read_text())
    sources = declared.get("tool", {}).get("uv", {}).get("sources", {})
    for line in declared.get("project", {}).get("dependencies", ()):
        source = sources.get(Requirement(line).name, {})
        ref = next((f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source), "")
        yield f"{Requirement(line).name} @ git+{source['git']}{ref}" if "git" in source else line


def _is_gym(line: str) -> bool:
    return "../.." in line or re.match(r"nemo[-_]gym\b(?!-)", line) is not None


def with_requirements(
    python: Path,
    site: str,
    installed: Mapping[str, str],
    name: str,
    wanted: Sequence[str],
    server: Path | None = None,
) -> Path:
    """`python`, or an environment in the cache that adds `wanted` to its packages."""
    versions = {str(canonicalize_name(name)): version for name, version in installed.items()}
    if all(_is_met(line, versions) for line in wanted):
        return python
    # As Gym does: its types are built on this package's.
    pins = [f"openai=={versions['openai']}"] if "openai" in versions else []
    try:
        return _environment(f"nemo-gym-{name}", python, [*wanted, *pins], site, server)
    except InputError as error:
        kind = Lacks if any("://" in line for line in wanted) else Refused
        message = f"The requirements of {name} cannot be installed. {error}"
        raise kind(message, "its packages") from None


def _is_met(line: str, versions: Mapping[str, str]) -> bool:
    try:
        wanted = Requirement(line)
    except InvalidRequirement:  # a bare URL
        return False
    version = versions.get(canonicalize_name(wanted.name))
    plain = not (wanted.url or wanted.extras)
    return plain and version is not None and wanted.specifier.contains(version, prereleases=True)


def _environment(
    name: str, python: Path, wanted: Sequence[str], inherited: str = "", server: Path | None = None
) -> Path:
    """`inherited` is a site-packages folder, whose packages then need no second copy."""

    def fill(new: Path) -> None:
        (site,) = new.parents[1].glob("lib/python*/site-packages")
        (site / "nemo-gym.pth").write_text(inherited)
        try:
            install.install_packages(new, wanted, "--no-compile")  # a server imports little of it
        except InputError as error:
            with tempfile.TemporaryDirectory() as work:
                if server is None or not (options := _uv_options(server, Path(work))):
                    raise
                if not shutil.which("uv"):
                    raise InputError(
                        f"It has settings for uv, which is not on PATH. {error}"
                    ) from None
                words = install.Uv(Path(work)).for_cache(new, copy=False).words
                install.run([*words, "--quiet", *options, "--", *wanted], name="uv pip install")

    key = hashlib.sha256("\n".join([str(python), inherited, *wanted]).encode()).hexdigest()[:12]
    return install.filled_environment(f"{name}-{key}", str(python), fill) / "bin" / "python"


def _uv_options(server: Path, work: Path) -> list[str]:
    """Gym installs with uv, and some servers' requirements need their settings for it."""
    overrides, project = server / "overrides.txt", server / "pyproject.toml"
    options = [f"--override={overrides}"] if overrides.is_file() else []
    declared = tomllib.loads(project.read_text()) if project.is_file() else {}
    if extra := declared.get("tool", {}).get("uv", {}).get("extra-build-dependencies"):
        lines = [line for each in extra.values() for line in each if isinstance(line, str)]
        (work / "builds.txt").write_text("\n".join(lines))
        options.append(f"--build-constraint={work / 'builds.txt'}")
    return options
