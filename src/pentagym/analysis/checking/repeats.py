"""Play the same probes first and last: any difference is shared state, or chance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from pentagym.analysis.checking.player import Played, Player, Probe
from pentagym.analysis.checking.policies import CONSTANT, calling_each, saying
from pentagym.analysis.checking.report import Finding, Level, quoted, some_ids
from pentagym.analysis.checking.variables import CLASS_ATTRIBUTE, snapshot
from pentagym.core.task import Task
from pentagym.reward.scoring import uses_model
from pentagym.tasks.fingerprint import task_bytes

_TASKS = 4
_REPLAYS = 8
"""For each policy, shared among the tasks. A coin toss goes unseen by one once in 256 checks."""
_ISOLATE = (
    "Keep what a rollout changes on `self`, set in the tool class's __init__, and read it in the "
    "reward as `rollout.state`. For a cache, use functools.cache."
)


@dataclass
class Repeats:
    player: Player
    tasks: list[Task]
    brief: bool
    """Rollouts are costly, so a few are played again, and only once."""
    first: list[Played] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._repeated = self.tasks[: _TASKS // 2 if self.brief else _TASKS]
        self._contents = [task_bytes(task) for task in self.tasks]
        self._harness, self._reward = snapshot(self.player.harness), snapshot(self.player.reward)

    async def play_first(self) -> None:
        """One at a time, and the idle policy before any that could leave something behind."""
        tasks, player = self._repeated, self.player
        idle = await self._play([Probe("a constant", task, saying(CONSTANT)) for task in tasks])
        # Logged later, in the form that the reward wants: here the answer may be unreadable to it.
        solvers = [Probe("the reference", task, player.solver(task)) for task in tasks]
        self.first += await player.trial(solvers, at_once=1)
        self._note_changes()
        await self._play(
            [
                Probe("a call to each tool", probe.task, calling_each(rollout.turns[0].tools))
                for probe, rollout in idle
                if rollout.turns and rollout.turns[0].tools
            ]
        )

    async def play_again(self) -> list[Finding]:
        """Side by side this time, which shows up a global that each rollout resets."""
        self._note_changes()
        once = self.brief or uses_model(self.player.reward)
        copies = 1 if once else _REPLAYS // len(self._repeated)
        before = self.first * copies
        pairs = list(zip(before, await self.player.trial(p.probe for p in before), strict=True))
        return list(self._findings(pairs, still_changing=self._note_changes()))

    async def _play(self, probes: list[Probe]) -> list[Played]:
        played = await self.player.play(probes, at_once=1)
        self.first += played
        self._note_changes()
        return played

    def _note_changes(self) -> set[str]:
        before = self._harness | self._reward
        self._harness, self._reward = snapshot(self.player.harness), snapshot(self.player.reward)
        now = self._harness | self._reward
        changed = {name for name in now if now[name] != before.get(name, now[name])}
        self.changed |= changed
        return changed

    def _findings(
        self, pairs: list[tuple[Played, Played]], still_changing: set[str]
    ) -> Iterator[Finding]:
        varied = next(filter(None, (_other_input(*pair) for pair in pairs)), "")
        rescored = next(filter(None, (_other_reward(*pair) for pair in pairs)), "")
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
        # A cache stops changing once the same calls come round again.
        carries_state = any(
            name.startswith(CLASS_ATTRIBUTE) or (name in self._harness and name in self._reward)
            for name in still_changing
        )
        level: Level = "serious" if effect or carries_state else "warning"
        yield Finding(level, "state", f"{what} {effect}".strip(), _ISOLATE)

    def _repeatability(self, pairs: list[tuple[Played, Played]], rescored: str) -> Finding:
        if rescored:
            # No judge is quite repeatable.
            level: Level = "warning" if uses_model(self.player.reward) else "serious"
            fix = (
                "Make the reward depend only on the rollout: not on chance, time or other rollouts."
            )
            return Finding(level, "repeatable", rescored, fix)
        if not any(_comparable(*pair) for pair in pairs):
            what = "No conversation was scored twice, so the rewards could not be compared."
            return Finding("unchecked", "repeatable", what, "Fix the other findings first.")
        return Finding("ok", "repeatable", "The same conversation got the same reward each time.")


def _other_input(first: Played, again: Played) -> str:
    """Says how the environment answered the same replies differently, if it did."""
    for a, b in zip_longest(first.rollout.messages, again.rollout.messages):
        if a == b:
            continue
        if a is None or b is None or a.role == "assistant":
            break
        return (
            f"On task {quoted(first.probe.task.id)}, the same replies got the {a.role} message "
            f"{quoted(a.content)} and later {quoted(b.content)}."
        )
    return ""


def _other_reward(first: Played, again: Played) -> str:
    a, b = first.rollout.reward or 0.0, again.rollout.reward or 0.0
    if not _comparable(first, again) or math.isclose(a, b, abs_tol=1e-6):
        return ""
    task = quoted(first.probe.task.id)
    return f"On task {task}, the same conversation scored {a:.6g} and later {b:.6g}."


def _comparable(first: Played, again: Played) -> bool:
    a, b = first.rollout, again.rollout
    return a.score is not None and b.score is not None and a.messages == b.messages
