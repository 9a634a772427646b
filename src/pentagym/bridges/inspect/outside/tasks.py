"""Load a task as `inspect eval` does, with the same samples every time, or refuse it."""
# mypy: disable-error-code="import-not-found, misc"

import difflib
import hashlib
import inspect
import itertools
import json
import random
import shutil
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from inspect_ai import Task, list_tasks, task_with
from inspect_ai._eval.loader import create_file_tasks, load_file_tasks
from inspect_ai._eval.registry import task_create
from inspect_ai._util.config import parse_cli_args
from inspect_ai._util.entrypoints import entry_point_load_errors
from inspect_ai._util.registry import registry_find, registry_info, registry_lookup
from inspect_ai.dataset import Sample
from pydantic_core import to_jsonable_python

from ...pipes import Problem, explain

Json = dict[str, Any]

_OPTIONS = ("epochs", "message_limit", "sandbox", "time_limit", "token_limit", "turn_limit")
_INSTALL = "Add its package with --arg requires=REQUIREMENT, or give --arg python=PATH."


def load(file: str | None, name: str, arguments: dict[str, str]) -> tuple[Task, str]:
    """The task, and a digest of its code."""
    given = parse_cli_args([f"{key}={value}" for key, value in arguments.items()])
    options = {k.removeprefix("eval."): given.pop(k) for k in list(given) if k.startswith("eval.")}
    given = {key.removeprefix("task."): value for key, value in given.items()}
    _check_names("eval option", options, _OPTIONS)
    try:
        with _seeded():
            name = _import_file(Path(file), name) if file else name
            function = _function(name, given)
            task = (
                create_file_tasks(Path(file), [name], given)[0]
                if file
                else task_create(name, **given)
            )
    except ImportError as error:
        raise Problem(f"{explain(error).removesuffix('.')}. {_INSTALL}") from None
    if options.get("epochs", 1) != 1:
        raise Problem("eval.epochs can only be 1. --samples sets the rollouts for each sample.")
    task.epochs = options.pop("epochs", task.epochs)
    for option, value in options.items():
        if option != "sandbox" and (type(value) is not int or value < 1):
            raise Problem(f"eval.{option} must be a whole number above 0, not {value!r}.")
    return task_with(task, **options), _code_digest(Path(file or inspect.getfile(function)))


def samples_of(task: Task) -> dict[str, Sample]:
    """By id, which is its position from 1 where it has none, as in Inspect."""
    samples: dict[str, Sample] = {}
    for position, sample in enumerate(task.dataset, 1):
        sample.id = position if sample.id is None else sample.id
        if samples.setdefault(str(sample.id), sample) is not sample:
            raise Problem(f"Two of its samples have the id {sample.id!r}.")
    return samples


def check(task: Task, unsafe: bool) -> None:
    if task.sample_source is not None:
        raise Problem("It makes its samples as it runs, so they cannot be listed or resumed.")
    if not task.scorer:
        raise Problem("It has no scorer.")
    if any(registry_info(p.approver).name == "inspect_ai/human" for p in task.approval or ()):
        raise Problem("It asks a person to approve tool calls.")
    if any(part.type == "video" for sample in task.dataset for part in _parts(sample)):
        raise Problem("Its samples hold video, which a message cannot carry.")
    kinds = sandboxes(task)
    if "local" in kinds and not unsafe:
        raise Problem(
            "Its local sandbox runs the model's commands on this machine with no protection. To "
            "allow that, pass --unsafe-host."
        )
    if "docker" in kinds and not shutil.which("docker"):
        raise Problem("It needs a Docker sandbox, and docker is not on PATH.")


def sandboxes(task: Task) -> set[str]:
    """A task's own type of sandbox replaces its samples'."""
    specs = [task.sandbox] if task.sandbox else [sample.sandbox for sample in task.dataset]
    return {spec.type.rpartition("/")[2] for spec in specs if spec}


def listed(sample: Sample) -> Json:
    """The prompt is for showing and splitting. Solvers build the one that the model gets."""
    prompt = sample.input
    if not isinstance(prompt, str):
        prompt = [{"role": message.role, "content": message.text} for message in prompt]
    shown = {"id": str(sample.id), "prompt": prompt, "target": sample.target}
    return shown | {"choices": sample.choices, "digest": digest(sample)}


def digest(sample: Sample) -> str:
    """Messages get random ids, so those are left out."""
    given = sample.input
    content = given if isinstance(given, str) else [(m.role, m.content) for m in given]
    fields = [content, sample.target, sample.choices, sample.metadata, sample.setup]
    plain = to_jsonable_python(fields, fallback=lambda v: type(v).__name__, bytes_mode="base64")
    return hashlib.sha256(json.dumps(_without_ids(plain)).encode()).hexdigest()[:16]


def _without_ids(value: Any) -> Any:
    if isinstance(value, dict):
        skipped = "id" if value.keys() >= {"role", "content"} else None
        return {key: _without_ids(item) for key, item in value.items() if key != skipped}
    return list(map(_without_ids, value)) if isinstance(value, list) else value


def _parts(sample: Sample) -> Iterator[Any]:
    for message in () if isinstance(sample.input, str) else sample.input:
        yield from () if isinstance(message.content, str) else message.content


def _import_file(file: Path, name: str) -> str:
    names = [found.name for found in list_tasks(file.name, root_dir=file.parent)]
    if not names:
        raise Problem("It has no function marked @task.")
    if not name and len(names) > 1:
        raise Problem(f"It has several tasks. Add @NAME, with one of: {', '.join(names)}.")
    _check_names("task", [name or names[0]], names)
    load_file_tasks(file)
    return name or names[0]


def _function(name: str, arguments: Json) -> Any:
    """Inspect only warns of an argument that the task does not take."""
    if (found := registry_lookup("task", name)) is None:
        package = name.partition("/")[0]
        for point, error in entry_point_load_errors().items():
            if point.name == package:
                raise error
        known = [registry_info(each).name for each in registry_find(lambda i: i.type == "task")]
        close = difflib.get_close_matches(name, known, 1)
        raise Problem(
            f"There is no such task. {f'Did you mean {close[0]}?' if close else _INSTALL}"
        )
    parameters = inspect.signature(found).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        _check_names("argument", arguments, parameters)
    return inspect.unwrap(found)


def _check_names(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise Problem(f"It has no {kind} {unknown[0]!r}. It has: {', '.join(known) or 'none'}.")


@contextmanager
def _seeded() -> Iterator[None]:
    """Many tasks shuffle their samples or choices with no seed, and ids are often positions."""
    seed, made = random.Random.seed, Counter[tuple[str, int]]()

    def seed_by_caller(self: random.Random, a: Any = None, version: int = 2) -> None:
        # By caller, since a download makes generators of its own on the first load only.
        callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 1, None)
        frame, line = next(each for each in callers if each[0].f_globals is not vars(random))
        made[place := (frame.f_code.co_name, line)] += 1
        seed(self, f"{place}{made[place]}" if a is None else a, version)

    random.seed(0)
    np.random.seed(0)
    with patch.object(random.Random, "seed", seed_by_caller):
        yield
    random.seed()
    np.random.seed()


def _code_digest(file: Path) -> str:
    """Covers the file, and the modules in its folder that have been imported."""
    names = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
    folder = file.parent
    paths = (
        Path(name) for name in names if isinstance(name, str) and name.startswith(f"{folder}/")
    )
    own = {p for p in paths if "site-packages" not in p.relative_to(folder).parts and p.is_file()}
    contents = (path.read_bytes() for path in sorted({file, *own}))
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]
