"""Run the same probes first and last: any difference comes from shared state, or from chance.

To name the state, `_snapshot` digests the variables that outlive a rollout.
"""

import inspect
import itertools
import math
import sqlite3
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from types import CodeType, FunctionType
from typing import Any

from pentagym.analysis.check.policies import (
    CONSTANT,
    Probe,
    ProbeResult,
    ProbeRunner,
    calling_each,
    saying,
)
from pentagym.analysis.check.report import Finding, Level, quoted, some_ids
from pentagym.core.messages import text_with_hashes
from pentagym.core.task import Task
from pentagym.models.protocols import ChatModel
from pentagym.reward.scoring import uses_model
from pentagym.tasks.source import task_bytes

_CLASS_ATTRIBUTE = "the class attribute"

_SCALARS = (str, bytes, int, float, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_MAX_VALUES = 20_000
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


_TASKS = 4
_REPLAYS = 8
"""Per policy, shared among the tasks. One policy misses a coin toss once in 256 checks."""
_ISOLATE = (
    "Keep what a rollout changes on `self`, set in the tool class's __init__, and read it in the "
    "reward as `rollout.state`. For a cache, use functools.cache."
)


@dataclass
class StateCheck:
    """Call `run_first` before the other probes, and `run_again` after them."""

    prober: ProbeRunner
    tasks: list[Task]
    brief: bool
    """Rollouts are costly, so a few are run again, and only once."""
    first: list[ProbeResult] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._repeated = self.tasks[: _TASKS // 2 if self.brief else _TASKS]
        self._contents = [task_bytes(task) for task in self.tasks]
        self._harness, self._reward = _snapshot(self.prober.harness), _snapshot(self.prober.reward)

    async def run_first(self) -> None:
        """Run one at a time, with the idle policy before any that could leave state behind."""
        tasks, prober = self._repeated, self.prober
        idle = await self._run([Probe("a constant", task, saying(CONSTANT)) for task in tasks])
        # Logged later, in the form that the reward wants: here the answer may be unreadable to it.
        solvers = [Probe("the reference", task, prober.solver(task)) for task in tasks]
        self.first += await prober.run_unlogged(solvers, at_once=1)
        self._note_changes()
        await self._run(
            [
                Probe("a call to each tool", probe.task, calling_each(rollout.turns[0].tools))
                for probe, rollout in idle
                if rollout.turns and rollout.turns[0].tools
            ]
        )

    async def run_again(self) -> list[Finding]:
        """Run concurrently this time, which exposes a global that each rollout resets."""
        self._note_changes()
        once = self.brief or uses_model(self.prober.reward)
        copies = 1 if once else _REPLAYS // len(self._repeated)
        before = self.first * copies
        pairs = list(
            zip(before, await self.prober.run_unlogged(p.probe for p in before), strict=True)
        )
        return list(self._findings(pairs, still_changing=self._note_changes()))

    async def _run(self, probes: list[Probe]) -> list[ProbeResult]:
        results = await self.prober.run(probes, at_once=1)
        self.first += results
        self._note_changes()
        return results

    def _note_changes(self) -> set[str]:
        before = self._harness | self._reward
        self._harness, self._reward = _snapshot(self.prober.harness), _snapshot(self.prober.reward)
        now = self._harness | self._reward
        changed = {name for name in now if now[name] != before.get(name, now[name])}
        self.changed |= changed
        return changed

    def _findings(
        self, pairs: list[tuple[ProbeResult, ProbeResult]], still_changing: set[str]
    ) -> Iterator[Finding]:
        varied = next(filter(None, (_input_difference(*pair) for pair in pairs)), "")
        rescored = next(filter(None, (_reward_difference(*pair) for pair in pairs)), "")
        state = [*self._changed_tasks(), *self._shared(varied or rescored, still_changing)]
        if varied and not state:
            fix = (
                "If that is chance, seed it from the task, so that a task's samples face the same "
                "problem. If rollouts share a file or a server, give each its own."
            )
            state = [Finding("warning", "state", varied, fix)]
        yield from state or [Finding("ok", "state", "No rollout left a trace for another.")]
        yield self._repeatability(pairs, rescored)

    def _changed_tasks(self) -> Iterator[Finding]:
        pairs = zip(self.tasks, self._contents, strict=True)
        if changed := [task for task, content in pairs if task_bytes(task) != content]:
            what = f"Rollouts changed their task, which all its samples share: {some_ids(changed)}."
            fix = "Work on a copy: `copy.deepcopy(task.data[...])`."
            yield Finding("serious", "state", what, fix)

    def _shared(self, effect: str, still_changing: set[str]) -> Iterator[Finding]:
        if not self.changed:
            return
        what = f"Rollouts changed {' and '.join(sorted(self.changed))}, which all of them share."
        # A cache stops changing once the same calls repeat.
        holds_state = any(
            name.startswith(_CLASS_ATTRIBUTE) or (name in self._harness and name in self._reward)
            for name in still_changing
        )
        level: Level = "serious" if effect or holds_state else "warning"
        yield Finding(level, "state", f"{what} {effect}".strip(), _ISOLATE)

    def _repeatability(
        self, pairs: list[tuple[ProbeResult, ProbeResult]], rescored: str
    ) -> Finding:
        if rescored:
            # No judge is quite repeatable.
            level: Level = "warning" if uses_model(self.prober.reward) else "serious"
            fix = (
                "Make the reward depend only on the rollout: not on chance, time or other rollouts."
            )
            return Finding(level, "repeatable", rescored, fix)
        if not any(_comparable(*pair) for pair in pairs):
            what = "No conversation was scored twice, so the rewards could not be compared."
            return Finding("unchecked", "repeatable", what, "Fix the other findings first.")
        return Finding("ok", "repeatable", "The same conversation got the same reward each time.")


def _input_difference(first: ProbeResult, again: ProbeResult) -> str:
    """Describe how the environment answered the same replies differently, if it did."""
    for a, b in zip_longest(first.rollout.messages, again.rollout.messages):
        if a == b:
            continue
        if a is None or b is None or a.role == "assistant":
            break
        return (
            f"On task {quoted(first.probe.task.id)}, the same replies got the {a.role} message "
            f"{quoted(text_with_hashes(a))} and later {quoted(text_with_hashes(b))}."
        )
    return ""


def _reward_difference(first: ProbeResult, again: ProbeResult) -> str:
    a, b = first.rollout.reward or 0.0, again.rollout.reward or 0.0
    if not _comparable(first, again) or math.isclose(a, b, abs_tol=1e-6):
        return ""
    task = quoted(first.probe.task.id)
    return f"On task {task}, the same conversation scored {a:.6g} and later {b:.6g}."


def _comparable(first: ProbeResult, again: ProbeResult) -> bool:
    a, b = first.rollout, again.rollout
    return a.score is not None and b.score is not None and a.messages == b.messages


def _snapshot(root: object) -> dict[str, int]:
    """A digest of each global, class attribute and captured variable that `root`'s code names."""
    digests: dict[str, int] = {}
    seen: dict[int, object] = {}  # holding the objects keeps their ids from being used again
    pending: list[tuple[Any, str | None]] = [(root, None)]
    while pending:
        value, package = pending.pop()
        if id(value) in seen or isinstance(value, (*_SCALARS, ChatModel)):
            continue
        seen[id(value)] = value
        if _is_user_code(value, package):
            package = _package(value)
            for name, item in _variables(value):
                digests[name] = _digest(item)
                pending.append((item, package))
        pending += [(part, package) for part in _wrapped(value)]
    return digests


def _wrapped(value: Any) -> list[Any]:
    """The user's code that one of our objects, or one of Python's, wraps."""
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in list(items)[:200] if callable(item) or _is_ours(item)]
    if isinstance(value, type):
        return [] if _is_ours(value) else list(value.__bases__)
    if isinstance(value, FunctionType):
        return [value.__dict__.get("__wrapped__")]
    return list(getattr(value, "__dict__", {}).values()) if _is_ours(value) else [type(value)]


def _variables(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        yield from _function_variables(value)
        return
    is_class = isinstance(value, type)
    label = _CLASS_ATTRIBUTE if is_class else "the attribute"
    owner = (value if is_class else type(value)).__name__
    for name, item in list(getattr(value, "__dict__", {}).items()):
        if not name.startswith("__") or isinstance(item, FunctionType):
            yield f"{label} {owner}.{name}", item


def _function_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, names = function.__code__, _names(function.__code__)
    for name in names & function.__globals__.keys():
        item = function.__globals__[name]
        if not inspect.ismodule(item):
            yield f"the global {name}", item
        elif _is_user_code(item, _package(function)):
            yield from ((f"the global {name}.{n}", vars(item)[n]) for n in names & set(vars(item)))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield f"the captured variable {name}", cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    yield f"a default argument of {function.__qualname__}", defaults


def _names(code: CodeType) -> set[str]:
    inner = [_names(item) for item in code.co_consts if isinstance(item, CodeType)]
    return set(code.co_names).union(*inner)


def _digest(value: Any) -> int:
    """Breadth first and bounded, so that a large table costs little and its size still counts."""
    summaries: list[object] = []
    pending = deque([value])
    while pending and len(summaries) < _MAX_VALUES:
        summary, parts = _summarise(pending.popleft())
        summaries.append(summary)
        pending.extend(parts[: max(0, _MAX_VALUES - len(summaries) - len(pending))])
    return hash(tuple(summaries))


def _summarise(value: Any) -> tuple[object, list[Any]]:
    if isinstance(value, (*_SCALARS, itertools.count)):
        return repr(value), []
    if isinstance(value, dict):
        return len(value), [part for item in list(value.items())[:_MAX_VALUES] for part in item]
    if isinstance(value, _COLLECTIONS):
        return len(value), list(value)
    if isinstance(value, sqlite3.Connection):
        try:
            return value.total_changes, []
        except sqlite3.ProgrammingError:  # closed
            return None, []
    # What other libraries keep inside, such as a logger's cache, is not the user's state.
    plain = not callable(value) and not isinstance(value, ChatModel) and _is_user_code(value, "")
    return type(value).__name__, list(getattr(value, "__dict__", {}).values()) if plain else []


def _module(value: Any) -> str:
    if inspect.ismodule(value):
        return value.__name__
    owner = value if isinstance(value, type | FunctionType) else type(value)
    return owner.__module__ or ""


def _package(value: Any) -> str:
    return _module(value).partition(".")[0]


def _is_ours(value: Any) -> bool:
    return _package(value) == "pentagym" and not _module(value).startswith("pentagym.envs.")


def _is_user_code(value: Any, reached_from: str | None) -> bool:
    """Code handed to us is the user's, and so is what it uses, except for other packages."""
    if _is_ours(value) or _package(value) in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(_module(value)), "__file__", None) or ""
    return reached_from in (None, _package(value)) or not file.startswith(_INSTALLED)
