"""A verifiers package as an Environment."""

import logging
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pentagym.bridges.verifiers import installing, packages
from pentagym.bridges.verifiers.outside.pipes import Child, Json, Problem
from pentagym.bridges.verifiers.playing import ROW, PackageHarness, PackageReward
from pentagym.bridges.verifiers.versions import VERSIONS
from pentagym.core import secrets
from pentagym.core.errors import InputError
from pentagym.core.task import Task
from pentagym.environment import Environment
from pentagym.harness import agent_variables
from pentagym.sandbox.backends import unsafe_host
from pentagym.tasks.rows import Located
from pentagym.tasks.splits import split
from pentagym.tasks.stream import TaskSource

log = logging.getLogger("pentagym")

_OUTSIDE = Path(__file__).with_name("outside")
# As a package of its own, so that none of its files takes the place of the environment's.
_START = (
    "import importlib, sys, types; "
    "package = sys.modules['_pentagym'] = types.ModuleType('_pentagym'); "
    "package.__path__ = [sys.argv.pop()]; "
    "importlib.import_module('_pentagym.' + sys.argv.pop()).main()"
)
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "UV_PYTHON_DOWNLOADS": "never",
    "WANDB_MODE": "disabled",
}


def environment(address: str, held_out: float | None, arguments: dict[str, str]) -> Environment:
    label = "verifiers:" + re.sub(r"(?<=://)[^/]*@", "", address)
    try:
        package = packages.locate(address)
        generation = package.generation()
        _warn_of_other_version(label, package, VERSIONS[generation])
        child = _child(package, generation, arguments)
        try:
            described = child.running().ask("describe").result()
            for note in described["notes"]:
                log.warning("%s: %s", label, note)
            tasks, eval_tasks = _tasks(label, described, held_out)
        except BaseException:
            child.close()
            raise
    except (Problem, InputError) as error:
        raise InputError(secrets.redact_text(f"{label}: {error}")) from None
    identity = {"code": package.digest(), "verifiers": VERSIONS[generation], "given": arguments}
    return Environment(
        tasks,
        eval_tasks=eval_tasks,
        harness=PackageHarness(child, identity, described),
        reward=PackageReward(package.module, described["grouped"]),
    )


def _child(package: packages.Package, generation: str, arguments: dict[str, str]) -> Child:
    python = installing.python_for(VERSIONS[generation], package.requires)
    variables = _QUIET | agent_variables.without_proxy()
    # In variables, since verifiers starts tool servers that import the package too.
    variables["PYTHONPATH"] = str(package.path.parent)
    variables["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    settings = {"module": package.module, "arguments": arguments, "unsafe": unsafe_host()}
    command = [str(python), "-P", "-c", _START, generation, str(_OUTSIDE)]
    return Child(command, variables, str(Path.cwd()), settings)


def _warn_of_other_version(label: str, package: packages.Package, version: str) -> None:
    """Only an upper limit can keep a package from the last release of its generation."""
    for name, _, allowed in map(installing.split, package.requires):
        if name == "verifiers" and re.search(r"<|==|~=|@", allowed) and allowed != f"=={version}":
            log.warning("%s asks for verifiers %s, and runs on %s.", label, allowed, version)


def _tasks(
    label: str, described: Json, held_out: float | None
) -> tuple[TaskSource, TaskSource | None]:
    train, unseen = (
        TaskSource(label, partial(_read, label, rows)) if (rows := described[name]) else None
        for name in ("train", "eval")
    )
    if train and unseen:
        if held_out is not None:
            raise InputError("It has an evaluation set of its own, so it takes no held_out.")
        return train, unseen
    if (only := train or unseen) is None:
        raise InputError("It has no tasks.")
    if held_out is not None:
        return split(only, held_out=held_out)
    if unseen:
        log.warning(
            "%s has only an evaluation set, which training would use up. To keep some of it apart, "
            "pass --arg held_out=0.2.",
            label,
        )
    return only, None


def _read(label: str, rows: list[Json], base: Path | None) -> Iterator[Located]:
    for row in rows:
        where = f"{label}, task {row['id']}"
        try:
            yield where, Task(row["prompt"], row["row"].get("answer"), row["id"], {ROW: row["row"]})
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
