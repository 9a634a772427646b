"""Record the errors that the legacy API, or a reward built on it, would turn into a 0."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import openai
import verifiers as vf  # type: ignore[import-not-found]

from ...pipes import Outage, explain
from .legacy_apis import API, RELEASE

KEY = "pentagym_errors"
"""The key of a rollout's state under which the errors are listed."""

running: ContextVar[str] = ContextVar("running", default="")
"""The name of the reward function that is being called, if it has a weight."""

_MATH_ERRORS = ("Math verification failed", "Math verification hit hard timeout")
# Within one call of a reward function: what was tried, and how it failed.
_caught: ContextVar[dict[str, str]] = ContextVar("caught")
_policy_key: ContextVar[str | None] = ContextVar("policy_key", default=None)


def watch() -> None:
    later = ("_call_individual_reward_func", "_call_group_reward_func")
    for name in ("call_reward_func",) if RELEASE < (0, 1, 8) else later:
        setattr(vf.Rubric, name, _watch_reward(getattr(vf.Rubric, name)))
    _watch_judges(openai.OpenAI, openai.AsyncOpenAI)
    for client in (openai.OpenAI, openai.AsyncOpenAI):
        setattr(client, "__init__", _watch_creation(client.__init__))  # noqa: B010
    logging.getLogger(f"{vf.Rubric.__module__}.MathRubric").addFilter(_record_math_error)


@contextmanager
def playing(policy_key: str) -> Iterator[None]:
    """Turns may call a judge or a simulated user too, and carry on when it fails."""
    caught: dict[str, str] = {}
    token, key = _caught.set(caught), _policy_key.set(policy_key)
    try:
        yield
    finally:
        _caught.reset(token)
        _policy_key.reset(key)
    if caught:
        raise Outage("; ".join(sorted({*caught.values()})))


def _watch_reward(call: Callable[..., Any]) -> Callable[..., Any]:
    """A rubric turns the error of a reward function into 0, and leaves only a line in its log."""

    signature = inspect.signature(call)

    async def call_watched(rubric: Any, func: Callable[..., Any], *rest: Any, **named: Any) -> Any:
        given = signature.bind(rubric, func, *rest, **named).arguments
        group = "states" in given
        states = given["states"] if group else [given["state"]]
        weighted = any(weight for other, weight in API.weights(rubric) if other is func)

        @functools.wraps(func)
        async def watched(**arguments: Any) -> Any:
            caught: dict[str, str] = {}
            token, name = _caught.set(caught), running.set(watched.__name__ if weighted else "")
            try:
                result = func(**arguments)
                result = await result if inspect.isawaitable(result) else result
                return result if group else float(result)
            except Exception as error:
                caught = {"": explain(error)}
                raise
            finally:
                _caught.reset(token)
                running.reset(name)
                errors = [f"{watched.__name__}: {text}" for text in caught.values()]
                for member in states if errors and weighted else ():
                    member.setdefault(KEY, []).extend(errors)

        reward = await call(rubric, watched, *rest, **named)
        try:
            return await reward if inspect.isawaitable(reward) else reward  # 0.1.2 does not await
        except Exception:
            return 0.0  # as later releases do; the error has been recorded

    return call_watched


def _watch_judges(client: Any, async_client: Any) -> None:
    """Rewards often catch their judge's errors, so that an outage looks like wrong answers."""
    request, async_request = client.request, async_client.request

    def watched(self: Any, cast_to: Any, options: Any, **others: Any) -> Any:
        with _judge_call(self, options.json_data):
            return request(self, cast_to, options, **others)

    async def async_watched(self: Any, cast_to: Any, options: Any, **others: Any) -> Any:
        with _judge_call(self, options.json_data):
            return await async_request(self, cast_to, options, **others)

    client.request, async_client.request = watched, async_watched


def _watch_creation(create: Callable[..., None]) -> Callable[..., None]:
    """Without its key, a judge fails before any call."""

    @functools.wraps(create)
    def watched(*given: Any, **named: Any) -> None:
        try:
            create(*given, **named)
        except openai.OpenAIError as error:
            _caught.get({})["client"] = f"its judge failed: {explain(error)}"
            raise
        _caught.get({}).pop("client", None)

    return watched


@contextmanager
def _judge_call(client: Any, body: Any) -> Iterator[None]:
    """Record a failed call, unless the same question is later answered by any model."""
    caught = {} if client.api_key == _policy_key.get() else _caught.get({})
    question = body.get("messages") or body.get("input") if isinstance(body, dict) else body
    try:
        yield
    except openai.BadRequestError:
        raise  # a reply that is too long to judge must not escape its penalty
    except openai.APIError as error:
        caught[repr(question)] = f"its judge failed: {explain(error)}"
        raise
    if caught:
        caught.pop(repr(question), None)


def _record_math_error(record: logging.LogRecord) -> bool:
    """Once MathRubric's worker has died, it gives every answer a 0 and a warning."""
    if (message := record.getMessage()).startswith(_MATH_ERRORS):
        _caught.get({})["math"] = message.partition(" response=")[0]
    return True
