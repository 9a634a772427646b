"""Install an environment in two steps: `prepare` runs none of the source's code, `install` does."""

import importlib
import shlex
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import Distribution, PathDistribution, distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from pentagym.core.errors import InputError, PentagymError, RunError
from pentagym.environment.loading import ENTRY_POINTS
from pentagym.hub import catalog, git, project, sources
from pentagym.hub.project import Project
from pentagym.hub.sources import Folder, Package, Source, parse, refuse_pentagym
from pentagym.system import process
from pentagym.system.install import Command, Installer, find_installer, installed_version


@dataclass(frozen=True)
class Plan:
    source: Source
    revision: str
    """A commit, a version, or a digest of a folder's files."""
    project: Project
    folder: Path
    """The source's files at that revision."""
    installer: Installer
    wheels: Path

    @property
    def replaces(self) -> str | None:
        return installed_version(self.project.name)

    @property
    def commands(self) -> list[str]:
        if isinstance(self.source, Package):
            steps = self.install_commands(self.project.name, self.pinned_requirement)
        else:
            build = self.installer.build(self.folder, self.wheels)
            steps = [build, *self.install_commands(self.project.name, str(self.wheels / "WHEEL"))]
        return [shlex.join(step.words) for step in steps]

    @property
    def pinned_requirement(self) -> str:
        assert isinstance(self.source, Package)
        return f"{self.source.name}{self.source.extras}=={self.revision}"

    def install_commands(self, name: str, target: str) -> list[Command]:
        # Installers skip a version that is there already, even if it came from another commit.
        again = [self.installer.replace(target)] if installed_version(name) else []
        return [self.installer.install(target), *again]


@dataclass(frozen=True)
class Added:
    package: str
    version: str
    revision: str
    environments: list[catalog.Entry]


@contextmanager
def prepare(text: str) -> Iterator[Plan]:
    """Fetch a source and pin its revision. The plan is valid until the block ends."""
    source = parse(text)
    with tempfile.TemporaryDirectory(prefix="pentagym-") as temporary:
        work = Path(temporary)
        installer = find_installer(work)
        folder, revision, found = _fetch(source, installer, work / "source")
        refuse_pentagym(found.name)
        yield Plan(source, revision, found, folder, installer, work)


def install(plan: Plan) -> Added:
    source = plan.source
    target, found = (
        (plan.pinned_requirement, plan.project) if isinstance(source, Package) else _build(plan)
    )
    for command in plan.install_commands(found.name, target):
        _run(command, RunError, f"Installing {found.name} failed")
    importlib.invalidate_caches()
    if installed_version(found.name) != found.version:
        raise RunError(f"The installer put {found.name} where this Python does not look.")
    if not isinstance(source, Package):
        sources.write_origin(distribution(found.name), source, plan.revision)
    name = canonicalize_name(found.name)
    entries = [e for e in catalog.search().environments if canonicalize_name(e.package) == name]
    return Added(found.name, found.version, plan.revision, entries)


def _fetch(source: Source, installer: Installer, folder: Path) -> tuple[Path, str, Project]:
    if isinstance(source, Package):
        # Wheels only: finding the version of anything else means running its build.
        problem = f"There is no folder {source.name}, and no wheel of {source.shown}"
        _run(installer.unpack(source.requirement, folder), InputError, problem)
        found = _with_environments(PathDistribution(next(folder.glob("*.dist-info"))))
        return folder, found.version, found
    if isinstance(source, Folder):
        found = project.from_folder(source.path, source.shown)
        return source.path, project.folder_digest(source.path), found
    commit = git.check_out(source, folder)
    folder /= source.subdirectory
    return folder, commit, project.from_folder(folder, source.shown)


def _build(plan: Plan) -> tuple[str, Project]:
    if isinstance(plan.source, Folder) and project.folder_digest(plan.folder) != plan.revision:
        raise RunError(f"{plan.folder} has changed since it was shown. Nothing was installed.")
    _run(plan.installer.build(plan.folder, plan.wheels), RunError, "Building it failed")
    wheel = next(plan.wheels.glob("*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        info = next(p for p in zipfile.Path(archive).iterdir() if p.name.endswith(".dist-info"))
        found = _with_environments(PathDistribution(info))
    refuse_pentagym(found.name)
    return str(wheel), found


def _with_environments(package: Distribution) -> Project:
    found = project.from_distribution(package)
    if not found.environments:
        raise InputError(
            f"{found.name} {found.version} offers no environment, so it was not installed. "
            f"It needs an entry point in the group {ENTRY_POINTS}."
        )
    return found


def _run(command: Command, kind: type[PentagymError], problem: str) -> None:
    try:
        process.run(command.words, env=command.env)
    except process.ProgramFailed as error:
        raise kind(f"{problem}:\n{error.last_lines()}") from None
