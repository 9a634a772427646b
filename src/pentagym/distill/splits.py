"""What a student is trained and examined on: the logged turns, or the user's live environment."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from pentagym.analysis.comparing.arms import Arm, Reread, logged_agent
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.distill.matching import Recogniser
from pentagym.distill.pivots import sample_tasks
from pentagym.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.replay.environment import turn_environment
from pentagym.replay.turns import count_turns, turn_tasks
from pentagym.rollout.curation import Curated, Curation, Side
from pentagym.rollout.stored import read_rollouts, read_run
from pentagym.tasks.splits import split
from pentagym.tasks.stream import TaskSource

# The held-out sample must not change with the training seed, or seeds could not be compared.
_SAMPLE_SEED = 0


@dataclass(frozen=True)
class Course:
    curated: Curated
    env: Environment
    """Its `tasks` are for training, and its `eval_tasks` are the whole test side."""
    validation: TaskSource
    """Chooses between the stages."""
    test: TaskSource
    """Is reported, and chooses nothing."""
    logged: Arm
    """The logged agent on the test tasks, as far as the logs tell."""
    notes: list[str]
    live: bool


def logged_course(
    logs: Path, curation: Curation, judge: ChatModel | None, limit: int | None
) -> Course:
    curated, with_text = Curated(logs, curation), judge is not None
    counts = count_turns(curated, with_text=with_text)
    if not all(counts.tasks[side] for side in ("train", "validation", "test")):
        advice = "" if with_text else ", a --judge to score turns in words,"
        cure = f"Give logs of more tasks{advice} or a live --env."
        raise InputError(
            f"These logs have too few turns to train on and to hold out ({counts.tally()}). "
            f"{' '.join([*curated.warnings, cure])} `pentagym sft {logs}` needs none of that."
        )
    validation, test = (
        sample_tasks(turn_tasks(curated, side, with_text=with_text), limit, _SAMPLE_SEED)
        for side in ("validation", "test")
    )
    env = turn_environment(curated, eval_side="test", judge=judge)
    notes = [f"Logged turns: {counts.tally()}."]
    return Course(curated, env, validation, test, logged_agent(test), notes, live=False)


def live_course(logs: Path, curation: Curation, given: Environment, limit: int | None) -> Course:
    """Logs of a held-out task are known by how they open, and are kept out of fine-tuning."""
    env = copy(given)
    if env.eval_tasks is None:
        env.tasks, env.eval_tasks = split(env.tasks, held_out=0.2)
    env.tasks, held_back = split(env.tasks, held_out=0.1)
    sides: dict[Side, TaskSource]
    sides = {"train": env.tasks, "validation": held_back, "test": env.eval_tasks}
    for side, tasks in sides.items():
        if next(iter(tasks), None) is None:
            raise InputError(
                f"The environment has no task for the {side} side. Tasks are held out by their "
                "prompt, so it needs some dozens of different prompts."
            )
    masked = bool(read_run(logs)["settings"].get("mask_contacts"))
    known = Recogniser(sides, contacts_masked=masked)
    curated = Curated(logs, curation, known.side_of)
    validation, test = (sample_tasks(s, limit, _SAMPLE_SEED) for s in (held_back, env.eval_tasks))
    logged, notes = _logged_on(test, logs, known), list(_live_notes(env, curated, known))
    return Course(curated, env, validation, test, logged, notes, live=True)


def _live_notes(env: Environment, curated: Curated, known: Recogniser) -> Iterator[str]:
    yield "The logged agent's scores come from its logs, and may follow another rule."
    if unknown := sum(not known.matches(rollout) for rollout in curated.conversations("train")):
        yield (
            f"Conversations for SFT that open like none of the environment's tasks: {unknown:,}. "
            "If some are held-out tasks in other words, the figures for SFT and RL are too high."
        )
    if env._parts:
        yield "The mixture's weights count in choosing a stage. Here every task counts the same."


def _logged_on(tasks: TaskSource, logs: Path, known: Recogniser) -> Arm:
    """Unfiltered, since leaving out its bad conversations would flatter the logged agent."""
    by_id = {task.id: task for task in tasks}

    def read() -> Iterator[Rollout]:
        for rollout in read_rollouts(logs):
            match known.matches(rollout):
                case [("test", id)] if id in by_id:
                    yield replace(rollout, task=by_id[id])

    return Arm(Reread(read), logged=True)
