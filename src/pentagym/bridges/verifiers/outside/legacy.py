"""Run and score the rollouts of a package with a `load_environment` function."""

import copy
import difflib
import importlib
import inspect
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import openai
import verifiers as vf  # type: ignore[import-not-found]

from . import reward_errors
from .pipes import Json, Outage, Problem, explain, serve

_ENDINGS = {
    "max_turns_reached": "out_of_turns",
    "max_total_completion_tokens_reached": "out_of_tokens",
    "timeout_reached": "out_of_time",
}


class Service:
    def __init__(self, module: str, arguments: dict[str, str], unsafe: bool) -> None:
        load = importlib.import_module(module).load_environment
        given = _converted(load, arguments)
        # Not vf.load_environment, which calls any import that fails a package that is not there.
        env = self._env = load(**given)
        if not isinstance(env, vf.Environment):
            raise Problem(f"load_environment returned a {type(env).__name__}.")
        env.env_id, env.env_args = env.env_id or module, env.env_args or given
        self._sets = self._env.build_dataset(), self._env.build_eval_dataset()
        self._states: dict[str, Any] = {}
        reward_errors.watch()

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

    async def rollout(self, handle: str, row: Json, own: bool, url: str, key: str) -> str | None:
        client = _Client(self._openai.with_options(base_url=url, api_key=key))
        sampling = copy.deepcopy(self._env.sampling_args)
        env, row = _routed(self._env, row)
        started = time.monotonic()
        state = await env.rollout(
            row if own else _with_preamble(env, row), client, "policy", sampling
        )
        self._states[handle] = env, state
        error = state.get("error")
        # A tool call that cannot be parsed is the policy's mistake, so the rollout is scored.
        if error is not None and not isinstance(error, vf.ToolParseError):
            raise (Outage if isinstance(error, vf.InfraError) else Problem)(explain(error))
        ending = _ENDINGS.get(state.get("stop_condition"))
        # verifiers takes any TimeoutError, a sandbox's too, for the end of the policy's time.
        if ending == "out_of_time" and not _is_late(env, time.monotonic() - started):
            raise Problem("The environment raised a TimeoutError before its time limit.")
        return None if ending == "out_of_turns" and _was_done(env, state) else ending

    async def score(self, handles: list[str]) -> list[Json]:
        rubric, states = self._states[handles[0]][0].rubric, [self._states[h][1] for h in handles]
        if not any(map(_gives_reward, _rubrics(rubric))):
            raise Outage("Its rubric has no reward function with a weight.")
        await rubric.score_group(states)
        return [
            {"error": "; ".join(state[reward_errors.KEY])}
            if state.get(reward_errors.KEY)
            else {
                "value": float(state["reward"]),
                "parts": {name: float(value) for name, value in (state["metrics"] or {}).items()},
            }
            for state in states
        ]

    async def release(self, handle: str) -> None:
        if handle in self._states:
            env, state = self._states.pop(handle)
            await env.rubric.cleanup(state)


class _Client(vf.OpenAIChatCompletionsClient):  # type: ignore[misc]
    """Accepts an empty reply. As an error, it would escape its penalty."""

    async def raise_from_native_response(self, response: Any) -> None:
        """The gateway's replies are well formed."""

    async def from_native_response(self, response: Any) -> Any:
        parsed = await super().from_native_response(response)
        if parsed.message.content is None and not parsed.message.tool_calls:
            parsed.message.content = ""
        return parsed


def _routed(env: Any, row: Json) -> tuple[Any, Json]:
    """Route as `vf-eval` does. A group's own rubric gives 0 to the tasks of a nested group."""
    while isinstance(env, vf.EnvGroup):
        name, row, _ = env._route_child_input(row)  # noqa: SLF001
        env = env.get_env_for_name(name)
    return env, row


def _is_late(env: Any, seconds: float) -> bool:
    limit = getattr(env, "timeout_seconds", None)
    return limit is not None and seconds >= limit


def _was_done(env: Any, state: Any) -> bool:
    """verifiers counts a final answer on the last turn as reaching the limit. We do not."""
    if isinstance(env, vf.ToolEnv):
        return not state["trajectory"][-1]["completion"][-1].get("tool_calls")
    return bool(env.max_turns == 1)


def _gives_reward(rubric: Any) -> bool:
    stock = (vf.Rubric.score_group, vf.RubricGroup.score_group)
    weights = rubric._get_reward_weights()  # noqa: SLF001
    return any(weights) or type(rubric).score_group not in stock


def _with_preamble(env: Any, row: Json) -> Json:
    """Add to a user's task what verifiers adds to a question from its own data set."""
    prompt, system = row["prompt"], env.system_prompt
    if isinstance(prompt, str):
        prompt = [*(env.few_shot or ()), {"role": "user", "content": prompt}]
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
        hint = _did_you_mean(given, [*signature.parameters, "held_out"])
        raise Problem(f"{error}.{hint} Its arguments (--arg NAME=VALUE): {takes}.") from None
    return {name: _value(signature.parameters.get(name), text) for name, text in given.items()}


def _did_you_mean(given: dict[str, str], known: list[str]) -> str:
    close = (near for n in given if n not in known for near in difflib.get_close_matches(n, known))
    return next((f" Did you mean {near}?" for near in close), "")


def _value(parameter: inspect.Parameter | None, text: str) -> Any:
    if parameter and (isinstance(parameter.default, str) or _is_text(parameter.annotation)):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _is_text(annotation: Any) -> bool:
    words = set(re.findall(r"\w+", inspect.formatannotation(annotation)))
    return words - {"typing", "Optional", "Union", "None"} == {"str"}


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


def main() -> None:
    serve(Service)
