"""Logs into a run folder: `pentagym import`."""

import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from pentagym.core.errors import InputError, RunError
from pentagym.core.rollout import Rollout
from pentagym.rollout import logged
from pentagym.rollout.call_types import CallType, breakdown
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.progress import counting
from pentagym.rollout.repeats import Repeats
from pentagym.rollout.stored import RUN_FILE
from pentagym.traces.files import find_files
from pentagym.traces.finishing import Finisher
from pentagym.traces.gaps import Gaps
from pentagym.traces.gathering import Gatherer
from pentagym.traces.masking import Masker, mask_secrets
from pentagym.traces.schemas import Schemas, read_tools_file
from pentagym.traces.scores import Scores
from pentagym.traces.spool import Spool

StrPath = str | os.PathLike[str]

_MOST_MODELS = 20
_NO_CALLS = "The logs hold no model calls."


@dataclass
class ImportResult:
    conversations: int = 0
    assistant_turns: int = 0
    """Model calls that are in the logs, each counted once."""
    tool_calls: int = 0
    """In those turns."""
    skipped: int = 0
    """Rows, or calls within rows, that could not be used. `skipped.jsonl` lists them."""
    warnings: list[str] = field(default_factory=list)
    history_turns: int = 0
    """Further replies, known only from a later request."""
    tasks: int = 0
    score: str | None = None
    """The name of the logged score that became the reward."""
    scored: int = 0
    failed: int = 0
    mean_reward: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    turns_without_usage: int = 0
    cost: float | None = None
    """The sum of the logged costs."""
    models: dict[str, int] = field(default_factory=dict)
    """Turns by model."""
    formats: list[str] = field(default_factory=list)
    masked: dict[str, int] = field(default_factory=dict)
    out: str = ""
    cached_tokens: int = 0
    """Those of the prompt tokens that were read from the provider's cache."""
    call_types: list[CallType] = field(default_factory=list)


def import_traces(
    logs: StrPath | Iterable[StrPath],
    *,
    out: str | Path | None = None,
    tools: StrPath | None = None,
    score: str | None = None,
    mask_contacts: bool = False,
    keep_secrets: bool = False,
) -> ImportResult:
    """Read files and folders of logs, in any known format, into a run folder.

    The arguments are those of `pentagym import`. The same call on the same `out` resumes it.
    Raises InputError, and makes no folder, for an unknown format or if nothing is usable.
    """
    return _import_files(logs, out, tools, Scores(score), mask_contacts, keep_secrets)


def import_test_logs(
    logs: StrPath | Iterable[StrPath],
    *,
    out: Path,
    tools: StrPath | None = None,
    score: str | None = None,
    mask_contacts: bool = False,
) -> ImportResult:
    """As `import_traces`, but logs that lack the chosen score are imported unscored."""
    return _import_files(logs, out, tools, Scores(score, optional=True), mask_contacts, False)


def _import_files(
    logs: StrPath | Iterable[StrPath],
    out: str | Path | None,
    tools: StrPath | None,
    scores: Scores,
    mask_contacts: bool,
    keep_secrets: bool,
) -> ImportResult:
    with _plain_errors(), ExitStack() as stack:
        files = find_files([logs] if isinstance(logs, str | os.PathLike) else logs)
        tools_file = Path(tools).expanduser() if tools else None
        given = read_tools_file(tools_file) if tools_file else ()
        schemas = Schemas(given)
        identity = {"logs_checksum": _checksum(files), "score": scores.chosen}
        identity["tools_checksum"] = _checksum([tools_file]) if tools_file else None
        choices = {"mask_contacts": mask_contacts, "keep_secrets": keep_secrets}

        @cache
        def folder() -> RunFolder:
            names = [mask_secrets(str(path)) for path in list(files)[:100]]
            about = {"files": names, "tools": [asdict(tool) for tool in masker.tools(given)]}
            return stack.enter_context(RunFolder(out, logged.KIND, identity | choices, about))

        spool, gaps = stack.enter_context(closing(Spool())), stack.enter_context(closing(Gaps()))
        masker = Masker(spool, secrets=not keep_secrets, contacts=mask_contacts)
        if out and (Path(out).expanduser() / RUN_FILE).exists():
            folder()  # so that a folder of another run is refused before the long part
        result = _import(files, Finisher(spool, gaps, schemas, scores, masker), folder)
        gaps.save(folder().path)
        folder().save(**asdict(result))
        return result


def _import(
    files: dict[Path, bool], finisher: Finisher, folder: Callable[[], RunFolder]
) -> ImportResult:
    """`folder` makes the run folder, and is not called until there is a rollout for it."""
    gaps, scores = finisher.gaps, finisher.scores
    gatherer = Gatherer(finisher.spool, gaps, finisher.schemas, scores, finisher.templates)
    gatherer.read(files)
    undecided = scores.choose()
    result = ImportResult(score=scores.name, formats=[n for n, _ in gatherer.formats.most_common()])
    repeats = Repeats()

    def written() -> Iterator[Rollout]:
        joiner, stored = gatherer.joiner, None
        total = joiner.join()
        for traces in counting(joiner.conversations(), "Writing", total, "conversations"):
            if rollout := finisher.finish(traces):
                # The order is always the same, so those of an earlier invocation come first.
                stored = len(folder().index) if stored is None else stored
                if result.conversations >= stored:
                    folder().append(rollout)
                _count(result, rollout)
                repeats.add(rollout)
                yield rollout

    result.call_types = breakdown(written())
    result.tasks = len(set(repeats.task_ids()))
    result.warnings = gaps.warnings() + ([mask_secrets(undecided)] if undecided else [])
    if not result.conversations:
        raise InputError(f"Nothing to import. {' '.join(result.warnings[:3]) or _NO_CALLS}")
    result.skipped, result.masked = gaps.skipped, dict(finisher.masker.found)
    result.models = dict(Counter(result.models).most_common())
    result.out = str(folder().path)
    return result


def _count(result: ImportResult, rollout: Rollout) -> None:
    result.conversations += 1
    result.failed += rollout.status.failed
    if rollout.reward is not None:
        result.scored += 1
        mean = result.mean_reward or 0.0
        result.mean_reward = mean + (rollout.reward - mean) / result.scored
    if rollout.cost is not None:
        result.cost = (result.cost or 0.0) + rollout.cost
    result.history_turns += sum(turn.from_history for turn in rollout.turns)
    result.history_turns += sum(first.role == "assistant" for first in rollout.turns[0].inputs[:1])
    for turn in (turn for turn in rollout.turns if not turn.from_history):
        result.assistant_turns += 1
        result.tool_calls += len(turn.reply.tool_calls)
        result.turns_without_usage += turn.usage is None
        result.prompt_tokens += turn.usage.prompt_tokens if turn.usage else 0
        result.completion_tokens += turn.usage.completion_tokens if turn.usage else 0
        result.cached_tokens += turn.usage.cached_tokens if turn.usage else 0
        if turn.model and (turn.model in result.models or len(result.models) < _MOST_MODELS):
            result.models[turn.model] = result.models.get(turn.model, 0) + 1


def _checksum(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(mask_secrets(str(error))) from None
    except sqlite3.OperationalError as error:
        raise RunError(
            f"Cannot write a temporary file ({error}). Importing needs free space of up to twice "
            "the logs' size; set TMPDIR to a folder that has it."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or 'the logs'}: {error.strerror}.") from None
