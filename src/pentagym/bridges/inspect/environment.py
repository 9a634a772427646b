"""An Inspect task as an Environment: start its process, try it out, and read its samples."""

import logging
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pentagym.bridges import children
from pentagym.bridges.inspect.harness import (
    SAMPLE,
    TaskHarness,
    TaskReward,
    check_graders,
    no_judge,
)
from pentagym.bridges.pipes import Child, Json, Problem
from pentagym.bridges.requirements import digest_of, requirement
from pentagym.core import secrets
from pentagym.core.dialects import chat
from pentagym.core.errors import InputError, near_path
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.protocols import ChatModel
from pentagym.sandbox.backends.choice import unsafe_host
from pentagym.system import process, shared_venvs
from pentagym.system.peers import version_of
from pentagym.system.progress import waiting
from pentagym.tasks.rows import Located
from pentagym.tasks.source import TaskSource
from pentagym.tasks.splits import split

_VARIABLES = {
    "INSPECT_DISPLAY": "none",
    "INSPECT_TELEMETRY": "",
    "INSPECT_TRACE_LEVEL": "error",
    "PYTHONHASHSEED": "0",  # the order of a set may decide that of the samples
}
_RELEASE = "import importlib.metadata as m; print(m.version('inspect-ai'))"

log = logging.getLogger("pentagym")


def environment(
    address: str,
    arguments: dict[str, str],
    reward: str | None,
    held_out: float | None,
    judge: ChatModel | None,
    requires: list[str],
    python: str | None,
    *,
    policy_roles: list[str],
    one_judge: bool,
) -> Environment:
    label = f"inspect:{address}"
    try:
        file, name = _locate(address)
        wanted = requirements(file, name, requires)
        if python is not None and requires:
            raise InputError("Give python or requires, not both.")
        settings: Json = {"file": file and str(file), "name": name, "arguments": arguments}
        settings |= {"reward": reward, "policy_roles": policy_roles}
        child = _child(python_for(wanted) if python is None else _own_python(python), settings)
        try:
            with waiting(f"Loading {label}"):
                described = child.running().ask("describe").result()
                trial = child.running().ask("trial").result()
            _check_trial(trial, judge, one_judge)
            tasks = TaskSource(label, partial(_read, label, described["samples"]))
            train, eval_tasks = (
                (tasks, None) if held_out is None else split(tasks, held_out=held_out)
            )
        except BaseException:
            child.close()
            raise
    except (Problem, InputError) as error:
        raise InputError(secrets.redact_text(f"{label}: {error}")) from None
    for note in _notes(described, trial, judge):
        log.warning("%s: %s", label, note)
    identity = {key: described[key] for key in ("name", "code", "version")}
    identity |= {"arguments": arguments, "policy_roles": policy_roles}
    return Environment(
        train,
        eval_tasks=eval_tasks,
        harness=TaskHarness(child, identity, described["slots"], judge, one_judge),
        reward=TaskReward(described["reward"]),
    )


def requirements(file: Path | None, name: str, requires: list[str]) -> list[str]:
    """No other name is looked up in an index, where it may be a stranger's."""
    wanted = {f"inspect-ai=={version_of('inspect')}", "openai", *requires}
    given = list(map(requirement, requires))
    if any(each.name == "inspect-ai" for each in given):
        raise InputError(
            f"It runs only on Inspect {version_of('inspect')}, which is installed for you."
        )
    named = [each for each in given if each.name == "inspect-evals"]
    used = b"inspect_evals" in file.read_bytes() if file else name.startswith("inspect_evals/")
    if (named or used) and not any(each.specifier or each.url for each in named):
        wanted.add(f"inspect-evals=={version_of('inspect-evals')}")
    return sorted(wanted)


def python_for(wanted: list[str]) -> Path:
    name = f"inspect-{version_of('inspect')}-{digest_of(*wanted, sys.base_prefix)}"
    folder = shared_venvs.create(name, sys.executable, wanted, similar=["inspect-*"])
    return folder / "bin" / "python"


def _own_python(given: str) -> Path:
    if (found := shutil.which(Path(given).expanduser())) is None:
        raise InputError(f"There is no Python at {given}.")
    python = Path(found).absolute()  # resolving its link would leave the virtual environment
    try:
        release = process.run([python, "-c", _RELEASE], timeout=60).decode().strip()
    except (OSError, process.ProgramFailed):
        release = None
    if release != (tested := version_of("inspect")):
        has = "no Inspect" if release is None else f"Inspect {release}"
        raise InputError(
            f"{given} has {has}. The bridge replaces parts of Inspect {tested}, and could misread "
            f"another release: install inspect-ai=={tested} there."
        )
    return python


def _locate(address: str) -> tuple[Path | None, str]:
    """The task's file, if it has one, and its name, which a file with one task need not give."""
    written, _, name = (address, "", "") if address.endswith(".py") else address.rpartition("@")
    if written.endswith(".py"):
        if not (file := Path(written).expanduser()).is_file():
            raise InputError(f"There is no file {written}. {near_path(file, '*.py')}".rstrip())
        return file.resolve(), name
    package, _, name = address.partition("/")
    if not (package.isidentifier() and name) or "/" in name or Path(address).is_dir():
        raise InputError("Give FILE.py, FILE.py@TASK, or a name such as inspect_evals/gsm8k.")
    return None, address


def _child(python: Path, settings: Json) -> Child:
    command = children.command(python, "inspect", "service")
    variables = children.variables(python) | _VARIABLES
    return Child(command, variables, str(Path.cwd()), settings | {"unsafe": unsafe_host()})


def _check_trial(trial: Json, judge: ChatModel | None, one_judge: bool) -> None:
    for body in trial["requests"]:
        try:
            chat.read_request(body)
        except ValueError as error:
            raise InputError(f"The gateway cannot serve its requests: {error}.") from None
    if trial["refusal"]:
        raise InputError(trial["refusal"])
    if trial["others"] and judge is None:
        raise InputError(no_judge(trial["others"]))
    if not one_judge:
        check_graders(trial["graders"])


def _notes(described: Json, trial: Json, judge: ChatModel | None) -> Iterator[str]:
    yield from described["notes"]
    if judge is not None and trial["others"]:
        yield f"{judge.describe()['model']} answers for {', '.join(trial['others'])}."


def _read(label: str, samples: list[Json], base: Path | None) -> Iterator[Located]:
    for sample in samples:
        data = {SAMPLE: sample["digest"]} | ({"choices": c} if (c := sample["choices"]) else {})
        task = Task(sample["prompt"], sample["target"] or None, sample["id"], data)
        yield f"{label}, sample {sample['id']}", task
