"""Find the tasks in a folder."""

import logging
from collections.abc import Iterable
from pathlib import Path

from pentagym.bridges.harbor import folders
from pentagym.bridges.harbor.config import unknown_keys
from pentagym.bridges.harbor.options import Options, Unsupported
from pentagym.bridges.harbor.plans import Plan, read_plan
from pentagym.bridges.harbor.support import check_supported, unused_build_files
from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.core.task import Task

_SPLITS = ("train", "eval")

log = logging.getLogger("pentagym")


def read_splits(folder: Path, options: Options, *, skip_unsupported: bool) -> list[list[Plan]]:
    """One list, or two where the folder has train/ and eval/."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give a Harbor task, or a folder of them.")
    halves = [folder / name for name in _SPLITS]
    is_split = all(half.is_dir() and not _is_task(half) for half in halves) and not _is_task(folder)
    return [_read(part, options, skip_unsupported) for part in (halves if is_split else [folder])]


def by_name(plans: Iterable[Plan]) -> dict[str, Plan]:
    named: dict[str, Plan] = {}
    for plan in plans:
        if (first := named.setdefault(plan.name, plan)) is not plan:
            raise InputError(f"{first.folder} and {plan.folder} are both named {plan.name}.")
    return named


def task_of(plan: Plan) -> Task:
    """The digest lets a resumed run notice that the task was edited."""
    metadata = jsonio.loads(jsonio.dumps(plan.config.metadata))  # TOML has dates
    data = {"metadata": metadata, "digest": folders.digest(plan.folder, (".git", "__pycache__"))}
    return Task(plan.steps[0].instruction, id=plan.name, data=data)


def warn_of_differences(plans: list[Plan], options: Options) -> None:
    if keys := sorted({key for plan in plans for key in unknown_keys(plan.config)}):
        log.warning("These keys in task.toml are unknown, and have no effect: %s.", ", ".join(keys))
    if options.images == "host":
        log.warning("images=host: this machine's programs stand in for the tasks' base images.")
    elif bare := sum(not plan.place.has_image for plan in plans):
        log.warning(
            "%d of %d tasks have no environment/Dockerfile and no docker_image, so they use this "
            "machine's programs.",
            bare,
            len(plans),
        )
    if unused := [path for plan in plans for path in unused_build_files(plan, options)]:
        log.warning(
            "%s%s will not be built. As in Harbor, a docker_image takes the place of "
            "environment/Dockerfile, and only a separate verifier uses tests/Dockerfile.",
            unused[0],
            f" and {len(unused) - 1} more" if unused[1:] else "",
        )
    if names := ",".join(sorted({name for plan in plans for name in _withheld(plan, options)})):
        log.warning("Defaults stand in for your variables. To pass them: --arg variables=%s", names)
    online = sum(
        any({step.network, step.verification.network} != {"no-network"} for step in plan.steps)
        for plan in plans
    )
    if online and options.network != "all":
        log.warning(
            "%d of %d tasks are allowed a network in Harbor, and have none here (--arg network=all "
            "gives it). Tests that fail for lack of one may write 0: `pentagym check` finds them.",
            online,
            len(plans),
        )


def _withheld(plan: Plan, options: Options) -> set[str]:
    tables = [place.machine.env for place in plan.places()]
    tables += [step.verification.variables for step in plan.steps]
    return {name for table in tables for name in options.withheld(table)}


def _read(folder: Path, options: Options, skip_unsupported: bool) -> list[Plan]:
    plans, refused = [], []
    for task in _task_folders(folder):
        plan = read_plan(task)
        try:
            check_supported(plan, options)
            plans.append(plan)
        except Unsupported as reason:
            refused.append(f"{task} cannot run here: {reason}.")
    if refused and not (plans and skip_unsupported):
        more = f" Nor can {len(refused) - 1} more." if refused[1:] else ""
        rest = f" To run the other {len(plans)}, pass --arg skip_unsupported=true." if plans else ""
        raise InputError(refused[0] + more + rest)
    for line in refused:
        log.warning("Left out: %s", line)
    return plans


def _task_folders(folder: Path) -> list[Path]:
    if _is_task(folder):
        return [folder]
    inner = sorted(path for path in folder.iterdir() if path.is_dir())
    for path in inner:
        if (path / "instruction.md").exists() and not _is_task(path):
            raise InputError(f"{path} has an instruction.md, but no task.toml.")
    if not (found := list(filter(_is_task, inner))):
        raise InputError(f"There is no task.toml in {folder}, or in a folder directly under it.")
    return found


def _is_task(folder: Path) -> bool:
    return (folder / "task.toml").is_file()
