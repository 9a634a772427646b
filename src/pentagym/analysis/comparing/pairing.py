"""Find the tasks that the arms have in common."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pentagym.analysis.comparing.arms import Outcome, Outcomes
from pentagym.core.errors import InputError


@dataclass(frozen=True)
class Paired:
    tasks: Outcomes
    """The compared ones, as the first arm that has them all knows them."""
    arms: dict[str, Outcomes]
    """Each arm's outcomes on those. Logs may lack some."""
    left_out: dict[str, int]
    changed: int
    """Ids that stand for different tasks in different arms."""


def pair(arms: Mapping[str, Outcomes], logged: Collection[str]) -> Paired:
    """Logs do not narrow what the other arms are compared on, unless there are only logs."""
    live = [name for name in arms if name not in logged]
    first, *others = (arms[name] for name in live or arms)
    shared = [task for task in first if all(task in other for other in others)]
    # Two logs of one task need not open alike, as a user or a simulator wrote the opening.
    tasks = {
        task: first[task]
        for task in shared
        if not live or all(other[task].content == first[task].content for other in others)
    }
    changed = set(shared) - set(tasks)
    kept: dict[str, Outcomes] = {}
    for name, outcomes in arms.items():
        held = [task for task in tasks if task in outcomes]
        kept[name] = {t: outcomes[t] for t in held if not live or _alike(outcomes[t], tasks[t])}
        changed |= set(held) - set(kept[name])
    left_out = {name: len(arms[name]) - len(kept[name]) for name in arms}
    return Paired(tasks, kept, left_out, len(changed))


def nothing_in_common(arms: Mapping[str, Outcomes], changed: int) -> InputError:
    sizes = ", ".join(f"{name} has {len(outcomes):,}" for name, outcomes in arms.items())
    kinds = {each.turn is None for arm in arms.values() for each in arm.values()}
    if len(kinds) > 1:
        why = "Single logged turns (traces:) cannot be compared with whole tasks."
    elif changed:
        why = f"{changed:,} ids are shared, but their prompt, answer or data differ."
    else:
        why = "Tasks are paired by id: evaluate each model on the same tasks."
    return InputError(f"The runs have no task in common ({sizes}). {why}")


def _alike(one: Outcome, other: Outcome) -> bool:
    return not one.openings.isdisjoint(other.openings)
