"""Plays and scores the rollouts of a package with a `load_environment` function."""

import copy
import functools
import importlib
import inspect
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import openai
import verifiers as vf  # type: ignore[import-not-found]

from .pipes import Json, Problem, explain, serve

_ENDINGS = {
    "max_turns_reached": "out_of_turns",
    "max_total_completion_tokens_reached": "out_of_tokens",
    "timeout_reached": "out_of_time",
}
_FAULTS = "pentagym_faults"


class _Client(vf.OpenAIChatCompletionsClient):  # type: ignore[misc]
    """An empty reply is the policy's doing. As an error, it would escape its penalty."""

    async def raise_from_native_response(self, response: Any) -> None:
        """The gateway's replies are well formed."""

    async def from_native_response(self, response: Any) -> Any:
        parsed = await super().from_native_response(response)
        if parsed.message.content is None and not parsed.message.tool_calls:
            parsed.message.content = ""
        return parsed


class Service:
    def __init__(self, module: str, arguments: dict[str, str], unsafe: bool) -> None:
        load = importlib.import_module(module).load_environment
        self._env = vf.load_environment(module, **_converted(load, arguments))
        self._sets = self._env.build_dataset(), self._env.build_eval_dataset()
        self._states: dict[str, Any] = {}
        _notice_faults()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # Each rollout sets its own address and key. The run has time limits of its own.
        self._openai = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1", timeout=None)
        async with self._openai:
            yield

    async def describe(self) -> Json:
        train, held_out = (None if rows is None else _described(rows) for rows in self._sets)
        rubrics = list(_rubrics(self._env.rubric))
        return {
            "train": train,
            "eval": held_out,
            "grouped": any(rubric.has_group_rewards for rubric in rubrics),
            "uses_model": any(isinstance(rubric, vf.JudgeRubric) for rubric in rubrics),
            "starts_processes": False,
            "notes": [],
        }

    async def play(self, handle: str, row: Json, own: bool, url: str, key: str) -> str | None:
        client = _Client(self._openai.with_options(base_url=url, api_key=key))
        sampling = copy.deepcopy(self._env.sampling_args)
        row = row if own else self._completed(row)
        state = self._states[handle] = await self._env.rollout(row, client, "policy", sampling)
        error = state.get("error")
        # A call that cannot be read is the policy's doing, so it is scored.
        if error is not None and not isinstance(error, vf.ToolParseError):
            raise Problem(explain(error))
        ending = _ENDINGS.get(state.get("stop_condition"))
        return None if ending == "out_of_turns" and self._was_done(state) else ending

    async def score(self, handles: list[str]) -> list[Json]:
        states = [self._states[handle] for handle in handles]
        await self._env.rubric.score_group(states)
        return [
            {"error": "; ".join(state[_FAULTS])}
            if state.get(_FAULTS)
            else {
                "value": float(state["reward"]),
                "parts": {name: float(value) for name, value in (state["metrics"] or {}).items()},
            }
            for state in states
        ]

    async def release(self, handle: str) -> None:
        if (state := self._states.pop(handle, None)) is not None:
            await self._env.rubric.cleanup(state)

    def _was_done(self, state: Any) -> bool:
        """To verifiers, a final answer on the last turn has run into the limit too."""
        if isinstance(self._env, vf.ToolEnv):
            return not state["trajectory"][-1]["completion"][-1].get("tool_calls")
        return bool(self._env.max_turns == 1)

    def _completed(self, row: Json) -> Json:
        """A task of the user's gets what verifiers adds to a data set's question."""
        prompt, system = row["prompt"], self._env.system_prompt
        if isinstance(prompt, str):
            prompt = [*(self._env.few_shot or ()), {"role": "user", "content": prompt}]
        if system and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        return {"example_id": 0, **row, "prompt": prompt}


def _converted(load: Callable[..., Any], arguments: dict[str, str]) -> Json:
    signature = inspect.signature(load)
    given = {name.removeprefix("env."): text for name, text in arguments.items()}
    try:
        signature.bind(**given)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise Problem(f"{error}. Its arguments (--arg NAME=VALUE): {takes}.") from None
    return {name: _value(signature.parameters.get(name), text) for name, text in given.items()}


def _value(parameter: inspect.Parameter | None, text: str) -> Any:
    if parameter and (isinstance(parameter.default, str) or parameter.annotation in (str, "str")):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _described(rows: Any) -> list[Json]:
    plain = (json.loads(json.dumps(dict(row), default=_as_text)) for row in rows)
    return [{"id": n, "prompt": row.get("prompt") or "", "row": row} for n, row in enumerate(plain)]


def _as_text(value: Any) -> Any:
    if not hasattr(value, "isoformat"):  # dates, which verifiers' own runner sends on as text too
        raise Problem(f"its data set holds a {type(value).__name__}, which JSON has no form for.")
    return value.isoformat()


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    routed = [env.rubric for env in getattr(rubric, "env_map", {}).values()]
    for inner in [*getattr(rubric, "rubrics", ()), *routed]:
        yield from _rubrics(inner)


def _notice_faults() -> None:
    """A rubric turns the error of a reward function into 0, and leaves only a line in its log."""
    for name in ("_call_individual_reward_func", "_call_group_reward_func"):
        setattr(vf.Rubric, name, _noticing(getattr(vf.Rubric, name)))


def _noticing(call: Callable[..., Any]) -> Callable[..., Any]:
    async def call_watched(rubric: Any, func: Callable[..., Any], state: Any) -> Any:
        group = isinstance(state, list)
        weights = [w for f, w in zip(rubric.funcs, rubric.weights, strict=True) if f is func]

        @functools.wraps(func)
        async def watched(**arguments: Any) -> Any:
            try:
                result = func(**arguments)
                result = await result if inspect.isawaitable(result) else result
                return result if group else float(result)
            except Exception as error:
                for member in (state if group else [state]) if any(weights) else ():
                    member.setdefault(_FAULTS, []).append(f"{watched.__name__}: {explain(error)}")
                raise

        return await call(rubric, watched, state)

    return call_watched


def main() -> None:
    serve(Service)
