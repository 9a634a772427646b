"""Logs into a run folder: `pentagym import`.

MERGED: The first pass of an import: read every row, and hand each trace to the joiner.

MERGED: The second pass of an import: each conversation's traces into a rollout.
"""

import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import chain, takewhile
from pathlib import Path

from pentagym.core import jsonio
from pentagym.core.errors import InputError, RunError
from pentagym.core.history import digest, message_digest
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout, Score, Turn
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.runs.folder import RunFolder
from pentagym.runs.index import RUN_FILE
from pentagym.runs.logs.call_types import (
    COSTS_KEY,
    TYPES_KEY,
    CallType,
    Templates,
    breakdown,
    system_text,
    turn_types,
)
from pentagym.runs.logs.conversations import KIND, logged_task
from pentagym.runs.logs.repeats import Repeats
from pentagym.runs.logs.targets import SCORES_KEY
from pentagym.system.progress import Progress, counting
from pentagym.traces import formats
from pentagym.traces.files import find_files, read_rows
from pentagym.traces.join import Joiner, Tree
from pentagym.traces.records import (
    BAD_ROW,
    Call,
    Found,
    Json,
    Piece,
    Place,
    Skip,
    Thread,
    Trace,
    cause_of,
)
from pentagym.traces.redact import Masker, mask_secrets
from pentagym.traces.repair import restore_calls, restore_history
from pentagym.traces.schemas import Schemas, read_tools_file
from pentagym.traces.scores import Scores
from pentagym.traces.spool import Spool
from pentagym.traces.warnings import Gaps

DUPLICATE = "a duplicate, which was imported once"

_MEGABYTE = 1_000_000


class Gatherer:
    def __init__(
        self, spool: Spool, gaps: Gaps, schemas: Schemas, scores: Scores, templates: Templates
    ) -> None:
        self._spool, self._gaps, self._schemas, self._scores = spool, gaps, schemas, scores
        self._templates, self._system = templates, ""
        self.joiner = Joiner(spool)
        self.formats: Counter[str] = Counter()

    def read(self, files: dict[Path, bool]) -> None:
        """`files` says of each whether it was named, and so must be in a known format."""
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
        for pieces in counting(groups, "Assembling", total, "traces"):
            first = next(pieces)
            try:
                found = list(first.assemble(piece.value for piece in chain([first], pieces)))
            except BAD_ROW as error:
                found = [Skip(first.group, cause_of(error))]
            self._take(found)

    def _read_file(self, path: Path, named: bool) -> Iterator[int]:
        """Yields how many bytes in it is, after each row."""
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
        if problem and named and not known:
            raise InputError(problem)
        if not (known or problem):
            self._gaps.note("file", "no rows", str(path))

    def _read_row(
        self, row: tuple[str, object] | Skip, path: Path, memo: Json
    ) -> Iterable[tuple[str, list[Found]]]:
        if isinstance(row, Skip):
            return [("", [row])]
        place = Place(path, row[0], memo)
        found = list(formats.read_row(row[1], place))
        for note in place.notes:
            self._gaps.note("row", note, place.where)
        return found

    def _take(self, found: Iterable[Found]) -> None:
        for one in found:
            if isinstance(one, Skip):
                self._gaps.skip(one)
            elif isinstance(one, Piece):
                self._spool.add_piece(one)
            else:
                self._take_trace(one)

    def _take_trace(self, trace: Trace) -> None:
        if trace.id and trace.threads and self._spool.count("trace", trace.id, _content(trace)):
            self._gaps.note("row", DUPLICATE, trace.where)
            return
        self._scores.observe(trace)
        for thread in trace.threads:
            self._schemas.observe(thread)
            self._observe_type(thread)
        if trace.threads:
            self.joiner.add(trace)

    def _observe_type(self, thread: Thread) -> None:
        for call in thread.calls.values():
            self._templates.observe_name(call.name, call.model)
        system = system_text(takewhile(lambda m: m.role != "assistant", thread.messages))
        if system != self._system and self._templates.wants_prompts:
            self._system = system
            self._templates.observe_prompt(mask_secrets(system))


def _content(trace: Trace) -> int:
    """Test doubles and some proxies give every response the same id."""
    return digest(*(message_digest(m) for thread in trace.threads for m in thread.messages))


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


_REPEAT = "its messages duplicate another's, but its id or labels differ, so it was kept"


@dataclass
class Finisher:
    spool: Spool
    gaps: Gaps
    schemas: Schemas
    scores: Scores
    masker: Masker
    templates: Templates = field(default_factory=Templates)

    def finish(self, stored: Iterable[Trace]) -> Rollout | None:
        traces = _loaded(stored)
        try:
            return self._rollout(traces)
        except RecursionError:
            self.gaps.skip(Skip(traces[0].where, "it is nested too deeply to be masked"))
            return None

    def _rollout(self, traces: list[Trace]) -> Rollout | None:
        threads = [thread for trace in traces for thread in trace.threads]
        orphans = restore_history(threads)
        restore_calls(threads)
        inferred = [self.schemas.supply(thread) for thread in threads]
        tree, where = Tree(threads), traces[0].where
        if not tree.turns:
            self.gaps.skip(Skip(where, "it holds no assistant reply to a prompt"))
            return None
        if self._is_copy(tree, traces):
            return None
        self._note(tree, traces)
        self.gaps.note("request", "the call that it continues is missing", where, orphans)
        self.masker.learn(m for turn in tree.turns for m in (*turn.inputs, turn.reply))
        turns = list(map(self._masked, tree.turns))
        costs = [call.cost for call in tree.calls if call.cost is not None]
        rollout = Rollout(Task(""), turns=turns, tail=tuple(map(self.masker.message, tree.tail)))
        rollout.cost, rollout.source = sum(costs) if costs else None, self.masker.text(where)
        if any(inferred):
            rollout.inferred_tools = tuple(tool.name for tool in self.schemas.inferred)
        more = self._score(rollout, traces) | self._about_calls(rollout, tree.calls)
        more |= self._call_scores(rollout, traces, tree.calls)
        rollout.task = self._task(turns, traces, more)
        rollout.sample = self.spool.count("task", rollout.task.id)
        self.gaps.inspect(rollout)
        return rollout

    def _note(self, tree: Tree, traces: list[Trace]) -> None:
        note, where = self.gaps.note, traces[0].where
        note("request", "its reply was not logged", where, tree.without_replies)
        note("row", DUPLICATE, where, tree.duplicates + sum(trace.duplicates for trace in traces))
        for guess in (g for trace in traces for thread in trace.threads for g in thread.guesses):
            note("request", guess, where)
        if any(len(thread.calls) > 1 for trace in traces for thread in trace.threads):
            note("row", "another row begins with it, so they were joined", where, len(traces) - 1)

    def _is_copy(self, tree: Tree, traces: list[Trace]) -> bool:
        """Equal conversations under different ids are repeats, and are all kept."""
        messages = [m for turn in tree.turns for m in (*turn.inputs, turn.reply)]
        said = digest(*map(message_digest, [*messages, *tree.tail]))
        about = jsonio.dumps([(trace.id, trace.task_id, trace.scores) for trace in traces])
        if self.spool.count("copy", said, about):
            self.gaps.note("conversation", DUPLICATE, traces[0].where)
            return True
        if self.spool.count("said", said):
            self.gaps.note("conversation", _REPEAT, traces[0].where)
        return False

    def _masked(self, turn: Turn) -> Turn:
        mask = self.masker
        inputs = tuple(map(mask.message, turn.inputs))
        return replace(
            turn,
            inputs=inputs,
            reply=mask.message(turn.reply),
            tools=mask.tools(turn.tools),
            name=turn.name and mask.text(turn.name),
            response_format=turn.response_format and mask.value(turn.response_format),
        )

    def _about_calls(self, rollout: Rollout, calls: list[Call]) -> Json:
        """For the task's data: the calls' types and costs, where the turns alone would mislead."""
        types = self.templates.types(rollout)
        about: Json = {} if types == turn_types(rollout) else {TYPES_KEY: types}
        if rollout.cost is not None and len({*types}) + len({call.model for call in calls}) > 2:
            costs = (call.cost for call in calls)
            about[COSTS_KEY] = [None if t.from_history else next(costs) for t in rollout.turns]
        return about

    def _score(self, rollout: Rollout, traces: list[Trace]) -> Json:
        """Returns the scores that have no place in it, for the task's data."""
        scores = self.masker.value(self.scores.of(traces))
        if error := next((trace.error for trace in traces if trace.error), None):
            # Frameworks log a reward of zero for an attempt that broke.
            rollout.status, rollout.error = Status.HARNESS_FAILED, self.masker.text(error)
        elif self.scores.name in scores:
            parts = {name: value for name, value in scores.items() if name != "reward"}
            rollout.score = Score(scores[self.scores.name], parts)
            return {}
        return {"scores": scores} if scores else {}

    def _call_scores(self, rollout: Rollout, traces: list[Trace], calls: list[Call]) -> Json:
        """For the task's data, where the mean would hide a failure that was then retried."""
        if rollout.reward is None:
            return {}
        scores = self.scores.of_calls(traces, calls)
        if set(scores) <= {None, rollout.reward}:
            return {}
        each = iter(scores)
        return {SCORES_KEY: [None if turn.from_history else next(each) for turn in rollout.turns]}

    def _task(self, turns: list[Turn], traces: list[Trace], more: Json) -> Task:
        opening = [*turns[0].inputs, turns[0].reply]
        if not any(message.role == "user" for message in opening):  # the agent spoke first
            opening += next((turn.inputs for turn in turns if turn.parent == 0), ())
        named = self.masker.text(next((trace.task_id for trace in traces if trace.task_id), ""))
        answer, data = map(self.masker.value, (traces[0].answer, traces[0].data))
        return logged_task(opening, named, answer, data | more)


def _loaded(stored: Iterable[Trace]) -> list[Trace]:
    """Each request repeats the history and the tools, which are held only once."""
    traces: list[Trace] = []
    messages: dict[Message, Message] = {}
    tools = None
    for trace in stored:
        for thread in trace.threads:
            if traces:
                thread.messages = [messages.setdefault(m, m) for m in thread.messages]
            tools = thread.tools = tools if thread.tools == tools else thread.tools
        traces.append(trace)
    return traces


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
            return stack.enter_context(RunFolder(out, KIND, identity | choices, about))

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
