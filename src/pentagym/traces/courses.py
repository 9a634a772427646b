"""What a student is trained and examined on: the logged turns, or the user's live environment."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path

from pentagym.analysis.comparing.arms import Arm, Reread, logged_agent, opening
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.rollout.curation import Curated, Curation, Side
from pentagym.rollout.stored import read_rollouts
from pentagym.tasks.splits import split
from pentagym.tasks.stream import TaskSource
from pentagym.traces.environment import turn_environment
from pentagym.traces.pivots import sample_tasks
from pentagym.traces.turn_tasks import count_turns, turn_tasks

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
        raise InputError(
            f"These logs have too few turns to train on and to hold out ({counts.tally()}). "
            f"Give logs of more tasks{advice} or a live --env. `pentagym sft {logs}` needs neither."
        )
    validation, test = (
        sample_tasks(turn_tasks(curated, side, with_text=with_text), limit, _SAMPLE_SEED)
        for side in ("validation", "test")
    )
    env = turn_environment(curated, held_out="test", judge=judge)
    notes = [f"Logged turns: {counts.tally()}."]
    return Course(curated, env, validation, test, logged_agent(test), notes, live=False)


def live_course(logs: Path, curation: Curation, given: Environment, limit: int | None) -> Course:
    """Logs of a held-out task are known by how they open, and are kept out of fine-tuning."""
    env = copy(given)
    if env.eval_tasks is None:
        env.tasks, env.eval_tasks = split(env.tasks, 0.2)
    env.tasks, held_back = split(env.tasks, 0.1)
    sides: dict[bytes, Side] = {opening(task): "validation" for task in held_back}
    sides |= {opening(task): "test" for task in env.eval_tasks}
    curated = Curated(logs, curation, lambda task: sides.get(opening(task), "train"))
    validation, test = (sample_tasks(s, limit, _SAMPLE_SEED) for s in (held_back, env.eval_tasks))
    for source in (env.tasks, validation, test):
        source.scan()  # which refuses a side with no tasks
    notes = ["The logged agent's scores come from its logs, and may follow another rule."]
    return Course(curated, env, validation, test, _logged_on(test, logs), notes, live=True)


def _logged_on(tasks: TaskSource, logs: Path) -> Arm:
    """Unfiltered, since leaving out its bad conversations would flatter the logged agent."""
    alike: dict[bytes, list[Task]] = defaultdict(list)
    for task in tasks:
        alike[opening(task)].append(task)

    def read() -> Iterator[Rollout]:
        for rollout in read_rollouts(logs):
            if len(found := alike.get(opening(rollout.task), [])) == 1:
                yield replace(rollout, task=found[0])

    return Arm(Reread(read), logged=True)
