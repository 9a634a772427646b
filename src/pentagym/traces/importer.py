"""`pentagym import`: turn logs into a run folder, in two passes.

The first pass (`_TraceReader`) reads every row into traces, which wait on disk. The joiner then
groups them into conversations, and the second pass (`RolloutBuilder`) writes a rollout for each.
"""

import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import chain, takewhile
from pathlib import Path

from pentagym.core.errors import InputError, RunError
from pentagym.core.history import digest, message_digest
from pentagym.core.rollout import Rollout
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import RUN_FILE
from pentagym.runs.logs.call_types import CallType, breakdown, system_text
from pentagym.runs.logs.conversations import KIND
from pentagym.runs.logs.repeats import Repeats
from pentagym.runs.logs.targets import exclusions, media_objections
from pentagym.runs.masking import mask_secrets
from pentagym.system.progress import Progress, counting
from pentagym.traces import formats
from pentagym.traces.audit.check import Audit
from pentagym.traces.audit.dropped import Dropped, Drops
from pentagym.traces.audit.items import SCORE
from pentagym.traces.files import find_files, read_rows
from pentagym.traces.join import Joiner
from pentagym.traces.records import (
    BAD_ROW,
    Branch,
    Found,
    Fragment,
    Json,
    Notes,
    Place,
    Skip,
    Trace,
    cause_of,
)
from pentagym.traces.redact import Masker
from pentagym.traces.rollouts.builder import RolloutBuilder
from pentagym.traces.rollouts.schemas import Schemas, read_tools_file
from pentagym.traces.rollouts.scores import Scores
from pentagym.traces.spool import Spool
from pentagym.traces.warnings import DUPLICATE, ImportWarnings

StrPath = str | os.PathLike[str]

_MEGABYTE = 1_000_000
_MOST_MODELS = 20
_NO_CALLS = "The logs hold no model calls."


@dataclass
class ImportResult:
    conversations: int = 0
    assistant_turns: int = 0
    """Model calls that are in the logs, each counted once."""
    tool_calls: int = 0
    """The tool calls in those turns."""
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
    dropped: list[Dropped] = field(default_factory=list)
    """The messages, calls, results and scores that were not kept. `dropped.jsonl` lists them."""
    excluded: dict[str, int] = field(default_factory=dict)
    """Replies that were kept but will not be trained on, because of how they were logged."""


def import_traces(
    logs: StrPath | Iterable[StrPath],
    *,
    out: str | Path | None = None,
    tools: StrPath | None = None,
    score: str | None = None,
    mask_contacts: bool = False,
    keep_secrets: bool = False,
    drop_media: bool = False,
) -> ImportResult:
    """Read files and folders of logs, in any known format, into a run folder.

    The arguments are those of `pentagym import`. The same call on the same `out` resumes it.
    Raises InputError, and makes no folder, for an unknown format or if nothing is usable.
    """
    return _import_files(logs, out, tools, Scores(score), mask_contacts, keep_secrets, drop_media)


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
    drop_media: bool = False,
) -> ImportResult:
    with _plain_errors(), ExitStack() as stack:
        files = find_files([logs] if isinstance(logs, str | os.PathLike) else logs)
        tools_file = Path(tools).expanduser() if tools else None
        given = read_tools_file(tools_file) if tools_file else ()
        schemas = Schemas(given)
        identity = {"logs_checksum": _checksum(files), "score": scores.chosen}
        identity["tools_checksum"] = _checksum([tools_file]) if tools_file else None
        choices = {"mask_contacts": mask_contacts, "keep_secrets": keep_secrets}
        choices |= {"drop_media": True} if drop_media else {}

        @cache
        def folder() -> RunFolder:
            names = [mask_secrets(str(path)) for path in list(files)[:100]]
            about = {"files": names, "tools": [asdict(tool) for tool in masker.tools(given)]}
            return stack.enter_context(RunFolder(out, KIND, identity | choices, about))

        spool = stack.enter_context(closing(Spool()))
        warnings = stack.enter_context(closing(ImportWarnings()))
        drops = stack.enter_context(closing(Drops()))
        masker = Masker(
            spool, secrets=not keep_secrets, contacts=mask_contacts, drop_media=drop_media
        )
        if out and (Path(out).expanduser() / RUN_FILE).exists():
            folder()  # so that a folder of another run is refused before the long part
        builder = RolloutBuilder(spool, warnings, drops, schemas, scores, masker)
        result = _import(files, builder, folder)
        drops.save(folder().path)
        warnings.save(folder().path)
        folder().save(**asdict(result))
        return result


def _import(
    files: dict[Path, bool], builder: RolloutBuilder, folder: Callable[[], RunFolder]
) -> ImportResult:
    """`folder` makes the run folder, and is not called until there is a rollout for it."""
    warnings, scores = builder.warnings, builder.scores
    reader = _TraceReader(builder)
    reader.read(files)
    undecided = scores.choose()
    result = ImportResult(score=scores.name, formats=[n for n, _ in reader.formats.most_common()])
    repeats = Repeats()

    def written() -> Iterator[Rollout]:
        joiner, stored = reader.joiner, None
        total = joiner.join()
        for traces in counting(joiner.conversations(), "Writing", total, "conversations"):
            if rollout := builder.build(traces):
                stored = _kept_rollouts(folder()) if stored is None else stored
                if result.conversations >= stored:
                    folder().append(rollout)
                _count(result, rollout)
                repeats.add(rollout)
                yield rollout

    result.call_types = breakdown(written())
    result.tasks = len(set(repeats.task_ids()))
    for where, name in scores.unused():
        builder.drops.add(SCORE, "what it scores is not in the logs", where, name)
    result.dropped = builder.drops.counts()
    result.warnings = warnings.messages() + ([mask_secrets(undecided)] if undecided else [])
    if not result.conversations:
        raise InputError(f"Nothing to import. {' '.join(result.warnings[:3]) or _NO_CALLS}")
    result.skipped, result.masked = warnings.skipped, dict(builder.masker.found)
    result.models = dict(Counter(result.models).most_common())
    result.out = str(folder().path)
    return result


def _kept_rollouts(folder: RunFolder) -> int:
    """An unfinished import is written again, as another release may have joined it otherwise."""
    if not folder.record.results:
        folder.clear_rollouts()
    return len(folder.index)


class _TraceReader:
    """The first pass: reads every row, and gives each trace to the joiner."""

    def __init__(self, builder: RolloutBuilder) -> None:
        self._spool, self._warnings = builder.spool, builder.warnings
        self._schemas, self._scores = builder.schemas, builder.scores
        self._templates, self._system = builder.templates, ""
        self._audit = Audit(builder.spool, builder.drops)
        self.joiner = Joiner(builder.spool)
        self.formats: Counter[str] = Counter()

    def read(self, files: dict[Path, bool]) -> None:
        """`files` says whether the user named each, in which case its format must be known."""
        sizes = {path: path.stat().st_size for path in files}
        before = shown = 0
        with Progress("Reading", sum(sizes.values()) // _MEGABYTE, lambda: "in MB") as progress:
            for path, named in files.items():
                for position in chain(self._read_file(path, named), [sizes[path]]):
                    while shown < (before + position) // _MEGABYTE:
                        shown += 1
                        progress.advance()
                before += sizes[path]
        self._assemble()

    def _assemble(self) -> None:
        groups, total = self._spool.groups(), self._spool.count_groups()
        for fragments in counting(groups, "Assembling", total, "traces"):
            first = next(fragments)
            try:
                found = list(
                    first.assemble(fragment.value for fragment in chain([first], fragments))
                )
                self._audit.add_assembled(first, found)
            except BAD_ROW as error:
                found = [Skip(first.group, cause_of(error))]
                with suppress(*BAD_ROW):
                    self._audit.add_assembled(first, found)
            self._take(found)

    def _read_file(self, path: Path, named: bool) -> Iterator[int]:
        """Read the file, and yield the byte position after each row."""
        memo: Json = {}
        known, problem = False, None
        with path.open("rb") as file:
            for row in read_rows(file, str(path)):
                for name, found in self._read_row(row, path, memo):
                    known = known or bool(name)
                    self._take(found)
                    if name:
                        self.formats[name] += 1
                    elif problem is None:
                        problem = _explained(row, found[0])
                if not file.closed:
                    yield file.tell()
        self._audit.end_file()
        if problem and named and not known:
            raise InputError(problem)
        if not (known or problem):
            self._warnings.note("file", "no rows", str(path))

    def _read_row(
        self, row: tuple[str, object] | Skip, path: Path, memo: Json
    ) -> Iterable[tuple[str, list[Found]]]:
        if isinstance(row, Skip):
            return [("", [row])]
        place = Place(path, row[0], memo)
        found = list(formats.read_row(row[1], place))
        records = [one for _, some in found for one in some]
        try:
            self._audit.add_row(row[1], place.where, records, place.notes)
        except BAD_ROW as error:  # what cannot be accounted for is not imported
            return [(name, [Skip(place.where, cause_of(error))]) for name, _ in found[:1]]
        self._note(place.notes, place.where)
        return found

    def _note(self, notes: Notes, where: str) -> None:
        for note in notes:
            if isinstance(note, str):
                self._warnings.note("row", note, where)

    def _take(self, found: Iterable[Found]) -> None:
        for one in found:
            if isinstance(one, Skip):
                self._warnings.skip(one)
            elif isinstance(one, Fragment):
                self._spool.add_fragment(one)
            else:
                self._take_trace(one)

    def _take_trace(self, trace: Trace) -> None:
        if trace.id and trace.branches and self._spool.count("trace", trace.id, _content(trace)):
            self._warnings.note("row", DUPLICATE, trace.where)
            return
        self._note(trace.notes, trace.where)
        trace.notes = set()
        self._scores.observe(trace)
        for branch in trace.branches:
            self._schemas.observe(branch)
            self._observe_type(branch)
        if trace.branches:
            self.joiner.add(trace)

    def _observe_type(self, branch: Branch) -> None:
        for call in branch.calls.values():
            self._templates.observe_name(call.name, call.model)
        system = system_text(takewhile(lambda m: m.role != "assistant", branch.messages))
        if system != self._system and self._templates.wants_prompts:
            self._system = system
            self._templates.observe_prompt(mask_secrets(system))


def _content(trace: Trace) -> int:
    """Test doubles and some proxies give every response the same id."""
    return digest(*(message_digest(m) for branch in trace.branches for m in branch.messages))


def _explained(row: tuple[str, object] | Skip, skip: Found) -> str:
    assert isinstance(skip, Skip)
    if skip.cause != formats.UNKNOWN or isinstance(row, Skip):
        return f"{skip.where}: {skip.cause}."
    keys = [key[:30] for key in row[1]][:12] if isinstance(row[1], dict) else []
    has = f"has the fields {', '.join(keys)}" if keys else "is not an object with fields"
    names = ", ".join(known.NAME for known in formats.FORMATS[:-1])
    return (
        f"{skip.where}: unknown format. The row {has}, and no list of messages. Known: {names}, "
        'and rows with a list such as [{"role": "user", "content": "..."}] under any key. For a '
        "table of inputs and replies, such as a classifier's, name those two columns prompt and "
        "completion; a column named system holds the instructions."
    )


def _count(result: ImportResult, rollout: Rollout) -> None:
    result.conversations += 1
    for pair in zip(exclusions(rollout), media_objections(rollout), strict=True):
        if reason := pair[0] or pair[1]:
            result.excluded[reason] = result.excluded.get(reason, 0) + 1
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
