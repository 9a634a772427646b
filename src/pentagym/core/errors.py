"""Errors, sorted by what should happen next."""

import importlib
import importlib.util
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from pentagym.core.status import Status


class PentagymError(Exception):
    """Stops a command. The message is one line that names the cause."""


class InputError(PentagymError):
    """The user's files, flags or code are wrong. Exit status 2."""


class RunError(PentagymError):
    """The run cannot go on, as with a dead endpoint or a full disk. Exit status 1."""


class TooManyFailures(RunError):
    """More rollouts failed than `max_failures` allows."""


class Failure(Exception):
    """An outage: something other than the policy broke. The rollout has no reward, and is retried.

    Any other exception is shown to the model if a tool raises it, and is a crash if a harness or a
    reward does.
    """

    status = Status.HARNESS_FAILED


class ModelFailure(Failure):
    status = Status.MODEL_FAILED


class SandboxFailure(Failure):
    status = Status.SANDBOX_FAILED


class RewardFailure(Failure):
    status = Status.REWARD_FAILED


class Crash(Failure):
    """No outage: if the model has replied, this counts against it, as any other exception does."""


class ModelCrash(Crash, ModelFailure):
    pass


class SandboxCrash(Crash, SandboxFailure):
    pass


class RewardCrash(Crash, RewardFailure):
    pass


class LimitReached(Exception):
    """The policy used up its turns or its context. The rollout ends and is scored."""

    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


def describe(error: BaseException) -> str:
    """The error as one piece of text, with its type where the message alone would not do."""
    if isinstance(error, Failure | PentagymError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. "
            f"Run: {installer()} 'pentagym[{extra}]'"
        ) from None


def installer() -> str:
    """For this Python. Another's pip would look for Pentagym on an index, where it is not."""
    python = shlex.quote(sys.executable)
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install"
    return f"uv pip install --python {python}"


@contextmanager
def first_error() -> Iterator[None]:
    """Around a TaskGroup: raise its first error as itself, so that callers can tell its kind."""
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
