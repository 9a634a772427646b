"""Read all the tasks once, for duplicates and leaks, and draw the sample that is probed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from pentagym.analysis.check.policies import answer_key
from pentagym.analysis.check.report import Finding, Level, quoted
from pentagym.analysis.digests import short_digest
from pentagym.core.messages import Message, text_with_hashes
from pentagym.core.task import Task
from pentagym.runs.logs.turns import logged_turn
from pentagym.system.progress import counting
from pentagym.tasks.source import TaskSource, task_bytes

# A stray repeat in a large public data set barely moves a score.
_SERIOUS_LEAK = 0.01
# Different conversations often open alike, in production as in the logs.
_SERIOUS_LEAK_OF_TURNS = 0.5


class _Keys(NamedTuple):
    id: str
    prompt: bytes
    answer: bytes
    data: bytes


@dataclass(frozen=True)
class TaskSet:
    """What is kept of one set of tasks: digests of them all, and a random sample."""

    keys: list[_Keys]
    sample: list[Task]
    unanswered: list[str]
    answers: Counter[bytes]
    commonest: Task | None
    """A task that has the most common answer."""

    @property
    def logged(self) -> bool:
        """Whether the tasks are logged turns."""
        return self.commonest is not None and logged_turn(self.commonest) is not None

    def share_with_answer_of(self, task: Task) -> float:
        return self.answers[short_digest(answer_key(task))] / len(self.keys)


def read_set(source: TaskSource, size: int, random: Random) -> TaskSet:
    """Raises InputError if a task does not load. Only digests and the sample are kept."""
    count = source.scan().count
    keys, sample, unanswered = [], [], []
    answers: Counter[bytes] = Counter()
    commonest, most = None, 0
    for position, task in enumerate(counting(source, "Reading", count, "tasks")):
        keys.append(key := _keys(task))
        if position < size:
            sample.append(task)
        elif (place := random.randint(0, position)) < size:
            sample[place] = task
        if task.answer is None:
            unanswered.append(task.id)
            continue
        answers[key.answer] += 1
        if answers[key.answer] > most:
            commonest, most = task, answers[key.answer]
    return TaskSet(keys, sample, unanswered, answers, commonest)


def task_findings(training: TaskSet, held_out: TaskSet | None) -> Iterator[Finding]:
    sets = {"training": training} | ({"held-out": held_out} if held_out else {})
    counts = " and ".join(f"{len(tasks.keys):,} {side}" for side, tasks in sets.items())
    yield Finding("ok", "tasks", f"{counts} tasks load.")
    # Where most prompts are the same, as in a game, it is the other fields that make a task.
    by_prompt = 2 * len({key.prompt for key in training.keys}) > len(training.keys)
    repeats = [found for side in sets for found in _repeats(side, sets[side], by_prompt)]
    yield from repeats or [Finding("ok", "duplicates", "No task is repeated.")]
    for side, tasks in sets.items():
        yield from _missing_answers(side, tasks)
    yield _leaks(training, held_out, by_prompt)


def _repeats(side: str, tasks: TaskSet, by_prompt: bool) -> Iterator[Finding]:
    seen: dict[bytes, str] = {}
    by_input: dict[bytes, str] = {}
    copies, conflicts = [], []
    for key in tasks.keys:
        if (first := seen.setdefault(_identity(key, by_prompt), key.id)) != key.id:
            copies.append((key.id, first))
        elif (first := by_input.setdefault(key.prompt + key.data, key.id)) != key.id and by_prompt:
            conflicts.append((key.id, first))
    total = f"of {len(tasks.keys):,} {side} tasks"
    if copies:
        what = f"{len(copies):,} {total} repeat an earlier one: {_pairs(copies)}."
        if tasks.logged:  # the logs count them as often as production saw them
            yield Finding("note", "duplicates", what)
        else:
            yield Finding("warning", "duplicates", what, "Remove the copies, which count twice.")
    if conflicts:
        what = f"{len(conflicts):,} {total} repeat a prompt with another answer: "
        fix = "Keep the right answer of each pair: no model can give both."
        yield Finding("warning", "duplicates", f"{what}{_pairs(conflicts)}.", fix)


def _missing_answers(side: str, tasks: TaskSet) -> Iterator[Finding]:
    if tasks.unanswered and tasks.answers:
        what = (
            f"{len(tasks.unanswered):,} of {len(tasks.keys):,} {side} tasks have no answer, though "
            f"the others do. The first is {quoted(tasks.unanswered[0])}."
        )
        yield Finding("warning", "tasks", what, "Fill the answers in, or remove those tasks.")


def _leaks(training: TaskSet, held_out: TaskSet | None, by_prompt: bool) -> Finding:
    split = "`tasks, eval_tasks = pg.tasks.split(...)`"
    if held_out is None:
        what = "There are no eval_tasks, so training cannot be measured on unseen tasks."
        return Finding("note", "leaks", what, f"Hold some out, with {split}.")
    trained = {_identity(key, by_prompt): key.id for key in training.keys}
    pairs = ((key.id, trained.get(_identity(key, by_prompt))) for key in held_out.keys)
    leaked = [(held, same) for held, same in pairs if same is not None]
    if not leaked:
        return Finding("ok", "leaks", "No held-out task is among the training tasks.")
    share = _SERIOUS_LEAK_OF_TURNS if held_out.logged else _SERIOUS_LEAK
    level: Level = "serious" if len(leaked) >= share * len(held_out.keys) else "warning"
    what = (
        f"{len(leaked):,} of {len(held_out.keys):,} held-out tasks are also training tasks, so "
        f"remembering would pass for learning: {_pairs(leaked)}."
    )
    return Finding(level, "leaks", what, f"Remove them from one side, or use {split}.")


def _identity(key: _Keys, by_prompt: bool) -> bytes:
    """Other fields are left out where possible, as they often hold a row's number or source."""
    enough = by_prompt and key.answer != short_digest("")
    return key.prompt + key.answer + (b"" if enough else key.data)


def _keys(task: Task) -> _Keys:
    data = task_bytes(replace(task, prompt="", answer=None, id="")) if task.data else b""
    prompt = "\0".join(map(_plain_text, task.messages))
    return _Keys(task.id, short_digest(prompt), short_digest(answer_key(task)), short_digest(data))


def _plain_text(message: Message) -> str:
    calls = [call.name + call.arguments for call in message.tool_calls]
    return " ".join([message.role, *text_with_hashes(message).casefold().split(), *calls])


def _pairs(pairs: list[tuple[str, str]]) -> str:
    shown = ", ".join(f"{quoted(a)} is like {quoted(b)}" for a, b in pairs[:2])
    return shown + (", ..." if len(pairs) > 2 else "")
