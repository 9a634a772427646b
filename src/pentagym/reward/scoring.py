"""Call a reward function, and accept nothing from it but a finite number."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import FunctionType
from typing import Any

from pentagym.core.errors import InputError, RewardCrash
from pentagym.core.rollout import Rollout, Score
from pentagym.system import threads
from pentagym.system.clock import queued

Reward = Callable[[Rollout], Any]
"""Returns a number or a Score, directly or as an awaitable.

It may have a `close` method, and set the flags `uses_model`, `uses_sandbox` and `needs_group`. A
plain function has none of them, so read each flag through the function of the same name.
"""

_caller: ContextVar[tuple[asyncio.AbstractEventLoop, Context] | None] = ContextVar(
    "caller", default=None
)


async def score(reward: Reward, rollout: Rollout) -> Score:
    result = await _call(reward, rollout)
    if not isinstance(result, Score):
        return Score(_number(result, reward))
    parts = {str(name): _number(value, reward) for name, value in result.parts.items()}
    reasons = {str(name): str(text) for name, text in result.reasons.items()}
    return Score(_number(result.value, reward), parts, reasons)


def check_called(reward: Reward) -> None:
    """Some ready-made rewards take settings first, and their brackets are easily forgotten."""
    ours = isinstance(reward, FunctionType) and reward.__module__.startswith("pentagym.reward.")
    if ours and "rollout" not in inspect.signature(reward).parameters:
        raise InputError(f"{name_of(reward)} makes a reward, so call it: {name_of(reward)}(...).")


def uses_model(reward: object) -> bool:
    return bool(getattr(reward, "uses_model", False))


def uses_sandbox(reward: object) -> bool:
    return bool(getattr(reward, "uses_sandbox", False))


def name_of(reward: Callable[..., Any]) -> str:
    """What people call a reward, or a harness."""
    if isinstance(reward, partial) and not hasattr(reward, "__name__"):
        return name_of(reward.func)
    return getattr(reward, "__name__", type(reward).__name__).strip("<>")


def _number(value: Any, reward: Reward) -> float:
    try:
        if not isinstance(value, (str, bytes)) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise RewardCrash(f"The reward {name_of(reward)} returned {value!r:.80}, not a finite number.")


async def _call(function: Callable[[Any], Any], argument: Any) -> Any:
    """`threads.call`, such that `queued_in_thread` can find the caller's time limits."""
    if inspect.iscoroutinefunction(function):
        return await threads.call(function, argument)
    # Not a copy: code in the thread must not touch the time limits itself.
    context = Context()
    context.run(_caller.set, (asyncio.get_running_loop(), copy_context()))
    return await threads.call(context.run, function, argument)


@contextmanager
def queued_in_thread() -> Iterator[None]:
    """`clock.queued` for a sync reward, which runs in a thread. Outside a run it does nothing."""
    pause = ExitStack()
    _on_callers_loop(lambda: pause.enter_context(queued()))
    try:
        yield
    finally:
        _on_callers_loop(pause.close)


def _on_callers_loop(action: Callable[[], object]) -> None:
    if caller := _caller.get():
        loop, context = caller
        with suppress(RuntimeError):  # the run has ended, and its loop is closed
            loop.call_soon_threadsafe(action, context=context)
