"""Tell an outage from a crash by a sample's exception, of which Inspect keeps only the text."""
# mypy: disable-error-code="import-not-found, misc"

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import openai
from inspect_ai._eval.task import error as handling
from inspect_ai._eval.task import run
from inspect_ai._util.error import PrerequisiteError
from inspect_ai.model._model import AttemptTimeoutError
from inspect_ai.util._sandbox.environment import SandboxUnavailableError

# Pentagym is not installed here, and its rule needs only the standard library.
_package = ModuleType("pentagym")
_package.__path__ = [str(Path(__file__).parents[3])]
with patch.dict(sys.modules, pentagym=_package):
    from pentagym.core.errors import is_outage

_ALSO = (AttemptTimeoutError, ModuleNotFoundError, PrerequisiteError, SandboxUnavailableError)


def watch(note: Callable[[], None]) -> None:
    """`note` is called, in the sample's context, when an outage ends it."""
    as_text = run.eval_error

    def eval_error(error: BaseException, *rest: Any) -> Any:
        if is_outage(error) or _lacks_something(error):
            note()
        return as_text(error, *rest)

    run.eval_error = handling.eval_error = eval_error


def _lacks_something(error: BaseException) -> bool:
    """The OpenAI client raises its base class for a missing key."""
    if isinstance(error, _ALSO) or type(error) is openai.OpenAIError:
        return True
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return any(_lacks_something(cause) for cause in causes if cause not in (None, error))
