"""`pentagym survey`: compare the stages that a README claims with its code and its commits.

Start at `survey` here. `rules` holds the heuristics, and `repository` reads git.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from io import BytesIO
from pathlib import Path

from pentagym.analysis.survey import rules
from pentagym.analysis.survey.repository import MAX_FILE_BYTES, Repository, is_bot, organisations
from pentagym.core.errors import InputError
from pentagym.system.progress import counting
from pentagym.system.readers import read_text

_CAVEAT = (
    "This is a heuristic: it goes by the words in names and in the README, and runs nothing. "
    "Read the evidence before you rely on it."
)

_FEW_LINES, _MANY_LINES, _SMALL_SHARE = 300, 5000, 0.08
_FEW_COMMITS = 5
_EVIDENCE = 3
_README = re.compile(r"(\.github/|docs/)?readme(\.(md|markdown|rst|txt))?", re.IGNORECASE)


@dataclass(frozen=True)
class Stage:
    claim: str | None
    """The quote from the README that claims this stage."""
    lines: int
    share: float
    """This stage's share of the lines in all five."""
    commits: int
    evidence: list[str]
    flags: list[str]


@dataclass(frozen=True)
class Surveyed:
    path: str
    commit: str
    last_commit: str
    placed: list[str]
    """The stages that are not thin."""
    stages: dict[str, Stage]
    other_lines: int
    commits: int
    organisations: dict[str, int]
    notes: list[str]


@dataclass(frozen=True)
class Survey:
    since: str
    repositories: list[Surveyed]
    caveat: str = _CAVEAT


def survey(folders: Iterable[Path]) -> Survey:
    since = datetime.now(UTC).replace(microsecond=0) - timedelta(days=365)
    opened = [(folder, Repository(folder)) for folder in folders]  # a bad one fails at once
    return Survey(since.date().isoformat(), [_surveyed(*each, since) for each in opened])


def _surveyed(folder: Path, repository: Repository, since: datetime) -> Surveyed:
    notes: list[str] = []
    claims = rules.claims(_readme(repository, notes))
    code = _Code(repository, notes)
    commits = [commit for commit in repository.commits(since) if not is_bot(commit)]
    if truncated := repository.shallow and any(commit.is_root for commit in commits):
        commits = [commit for commit in commits if not commit.is_root]  # it seems to add every file
        notes.append("A shallow clone: commits are missing. Run `git fetch --unshallow` in it.")
    work = Counter(stage for commit in commits for stage in code.stages_of(commit.paths))
    total = sum(code.files(name).total() for name in rules.STAGES)
    stages = {
        name: _stage(claims.get(name), code.files(name), total, work[name], truncated)
        for name in rules.STAGES
    }
    return Surveyed(
        path=str(folder),
        commit=repository.commit,
        last_commit=repository.date,
        placed=[name for name, stage in stages.items() if not _is_thin(stage.lines, stage.share)],
        stages=stages,
        other_lines=code.files(None).total(),
        commits=len(commits),
        organisations=organisations(commits, repository.addresses()),
        notes=notes,
    )


def _stage(
    claim: str | None, files: Counter[str], total: int, commits: int, truncated: bool
) -> Stage:
    lines, share = files.total(), files.total() / (total or 1)
    flags = ["thin"] if _is_thin(lines, share) else []
    flags += ["untended"] if lines and commits < _FEW_COMMITS and not truncated else []
    evidence = [path for path, _ in files.most_common(_EVIDENCE)]
    return Stage(claim, lines, share, commits if lines else 0, evidence, flags if claim else [])


def _is_thin(lines: int, share: float) -> bool:
    return lines < _FEW_LINES or (lines < _MANY_LINES and share < _SMALL_SHARE)


class _Code:
    """Each source file's stage, and its number of lines that are not blank."""

    def __init__(self, repository: Repository, notes: list[str]) -> None:
        paths = list(filter(rules.is_source, repository.files))
        self._package = rules.package_of(paths)
        self._stages: dict[str, str | None] = {}
        self._lines: dict[str, int] = {}
        trains = False
        for path, content in counting(repository.read(paths), "Reading", len(paths), "files"):
            text = content.decode(errors="replace")
            self._stages[path] = stage = rules.stage_of(path.removeprefix(self._package), text)
            self._lines[path] = sum(bool(line.strip()) for line in text.splitlines())
            trains = trains or (stage == "trainer" and rules.updates_weights(text))
        if unread := len(paths) - len(self._lines):
            limit = f"{MAX_FILE_BYTES >> 20} MiB"
            notes.append(f"Source files not read, as over {limit} or not in this copy: {unread:,}.")
        if not trains and (named := self.files("trainer")):
            notes.append(
                f"Files named for training, such as {named.most_common(1)[0][0]}, are not "
                "counted as a trainer: none of them takes a gradient step."
            )
            self._stages |= dict.fromkeys(named)

    def files(self, stage: str | None) -> Counter[str]:
        return Counter({path: n for path, n in self._lines.items() if self._stages[path] == stage})

    def stages_of(self, paths: Iterable[str]) -> set[str | None]:
        """A file that has since been deleted is judged by its path alone."""
        return {
            self._stages.get(path, rules.stage_of(path.removeprefix(self._package)))
            for path in filter(rules.is_source, paths)
        }


def _readme(repository: Repository, notes: list[str]) -> str:
    paths = sorted(filter(_README.fullmatch, repository.files), key=lambda path: "/" in path)
    for path, content in repository.read(paths[:1]):
        try:
            return read_text(BytesIO(content), path)
        except InputError:  # one damaged byte should not hide the claims, which are ASCII
            return content.decode(errors="replace")
    notes.append("No claims were read: the README is missing, a link, or too large.")
    return ""
