"""Tasks, a harness and a reward: all that is needed to evaluate or train a model."""

import inspect
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.core.settings import check_count
from pentagym.core.task import Task
from pentagym.harness.episode import Harness
from pentagym.harness.source_files import calling_file
from pentagym.harness.tool_loop import ToolLoop
from pentagym.reward.scoring import Reward, check_called
from pentagym.tasks.loaders import as_source
from pentagym.tasks.source import TaskSource


class Environment:
    """Tasks, a harness and a reward. Each argument is kept as an attribute of the same name.

    Args:
        tasks: A file path, relative to the file that makes this environment; a list of dicts or
            of `Task`; or a source from `pentagym.tasks`.
        reward: A function of the rollout, sync or async, or a `Rubric`.
        harness: A `ToolLoop`, or any async function of an `Episode`. By default, a single reply.
        eval_tasks: Held-out tasks, in any of the same forms. They are never trained on.
        max_tokens: The token limit for one turn, where the run does not set another.
        reference: A policy that solves the tasks, for `pentagym check`. Given the task and the
            messages so far, it returns the next reply, as a `ScriptedModel`'s script does.
    """

    def __init__(
        self,
        tasks: Any,
        *,
        reward: Reward,
        harness: Harness | None = None,
        eval_tasks: Any = None,
        max_tokens: int | None = None,
        reference: Callable[[Task, list[Message]], Any] | None = None,
    ) -> None:
        check_count(max_tokens=max_tokens)
        file = calling_file()
        base = file.parent if file else None
        self.tasks = as_source(tasks, base)
        self.eval_tasks = None if eval_tasks is None else as_source(eval_tasks, base)
        self.harness = ToolLoop() if harness is None else harness
        self.reward = reward
        self.max_tokens = max_tokens
        self.reference = reference
        self.file = file
        """The file that made this environment. None at a prompt or in a notebook."""
        self.parts: dict[str, Environment] = {}
        """The environments in a mixture, by name. Empty for any other environment."""
        _check_one_argument(self.harness, "harness", "async def harness(episode)")
        _check_async(self.harness)
        check_called(reward)
        _check_one_argument(reward, "reward", "def reward(rollout)")


@runtime_checkable
class ReadsTasks(Protocol):
    """A harness whose task files are in a form of its own."""

    def read_tasks(self, path: str | Path) -> TaskSource: ...


def given_tasks(env: Environment, tasks: Any) -> TaskSource:
    """Tasks that the user gives in place of the environment's."""
    if isinstance(tasks, str | Path) and isinstance(env.harness, ReadsTasks):
        return env.harness.read_tasks(tasks)
    return as_source(tasks, None)


def with_tasks(env: Environment, tasks: Any) -> Environment:
    """A copy with other training tasks. A relative path starts at the working folder."""
    other = copy(env)
    other.tasks = given_tasks(env, tasks)
    return other


def _check_async(harness: Any) -> None:
    """A lambda or a decorator's wrapper may well pass on the coroutine of an async function."""
    function = harness if inspect.isroutine(harness) else type(harness).__call__
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    layers = function, inspect.unwrap(function)
    if function.__name__ != "<lambda>" and not any(map(inspect.iscoroutinefunction, layers)):
        raise InputError(
            f"The harness {function.__qualname__} must be async: write `async def`, and "
            "`await episode.chat(...)`."
        )


def _check_one_argument(function: Any, role: str, example: str) -> None:
    try:
        if not isinstance(function, type):
            inspect.signature(function).bind(None)
            return
    except ValueError:  # a built-in, with no signature to check
        return
    except TypeError:
        pass
    name = getattr(function, "__name__", repr(function))
    raise InputError(f"The {role} must be a function of one argument, `{example}`; {name} is not.")
