"""Copy a run's metrics to TensorBoard or Weights & Biases."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pentagym.core import jsonio, secrets
from pentagym.core.errors import InputError, describe, require, unknown
from pentagym.runs.folder import RunFolder
from pentagym.system.files import writing

_Write = Callable[[int, dict[str, float]], None]


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        if name not in _OPENERS:
            raise InputError(unknown("tracker", name, _OPENERS))
        if name == "wandb":  # its own telemetry, which it decides on when imported
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        require(name, name)


class Trackers:
    def __init__(self, names: Iterable[str], folder: RunFolder) -> None:
        self._names, self._folder = set(names), folder
        self._writers: list[_Write] = []

    @contextmanager
    def opened(self, steps_done: int) -> Iterator[None]:
        with ExitStack() as stack:
            self._writers = [_OPENERS[n](self._folder, steps_done, stack) for n in self._names]
            yield

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Log the numbers in `values`, with those of inner mappings as `outer/inner`."""
        for write in self._writers:
            write(step, {name: number for name, number in _numbers(values) if name != "step"})


def _numbers(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}/{inner}", number) for inner, number in _numbers(value))
        elif isinstance(value, int | float):
            yield name, value


def _tensorboard(folder: RunFolder, steps_done: int, stack: ExitStack) -> _Write:
    """With TensorBoard's own writer, since torch's would need torch."""
    files = require("tensorboard.summary.writer.event_file_writer", "tensorboard")
    events = require("tensorboard.compat.proto.event_pb2", "tensorboard")
    with writing(path := folder.path / "tensorboard"):
        writer = files.EventFileWriter(str(path))
    stack.callback(writer.close)

    def add(step: int, **content: Any) -> None:
        writer.add_event(events.Event(wall_time=time.time(), step=step, **content))

    def write(step: int, numbers: dict[str, float]) -> None:
        with writing(path):
            for name, number in numbers.items():
                add(step, summary={"value": [{"tag": name, "simple_value": number}]})
            writer.flush()

    # This makes readers discard the steps after the checkpoint, which are about to be taken again.
    add(steps_done and steps_done + 1, session_log={"status": "START"})
    return write


def _wandb(folder: RunFolder, steps_done: int, stack: ExitStack) -> _Write:
    wandb, path = require("wandb", "wandb"), folder.path.resolve()
    # Only settings and metrics go. The command line and the console may hold a password.
    private = wandb.Settings(
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "pentagym"),
            name=os.environ.get("WANDB_NAME", path.name),
            id=hashlib.sha256(bytes(path) + folder.record.created.encode()).hexdigest()[:12],
            resume="allow",
            reinit="create_new",
            dir=path,
            config=jsonio.loads(secrets.redact(jsonio.dumps(folder.record.settings))),
            settings=private,
        )
    except wandb.Error as error:
        cause = describe(error).partition("\n")[0]
        raise InputError(
            f"Weights & Biases did not start ({cause}). Run `wandb login`, or set "
            "WANDB_MODE=offline."
        ) from None
    stack.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))
    # Its own step counter never goes back, so it would drop the steps that are taken again.
    run.define_metric("*", step_metric="step")
    return lambda step, numbers: run.log(numbers | {"step": step})


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb}
