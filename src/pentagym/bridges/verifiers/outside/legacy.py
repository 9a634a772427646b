"""Run and score the rollouts of a package with a `load_environment` function."""

import base64
import difflib
import importlib
import inspect
import io
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import openai
import verifiers as vf  # type: ignore[import-not-found]

from ...pipes import Json, Outage, Problem
from . import reward_errors
from .legacy_apis import API, RELEASE, Played, overrides, routed
from .thinking import Thinking
from .trial import Trial

_BYTES, _IMAGE = "pentagym.bytes", "pentagym.image"


class Service:
    def __init__(self, module: str, arguments: dict[str, str], unsafe: bool) -> None:
        load = importlib.import_module(module).load_environment
        given = _converted(load, arguments)
        # Not vf.load_environment, which calls any import that fails a package that is not there.
        env = self._env = load(**given)
        if not isinstance(env, vf.Environment):
            raise Problem(f"load_environment returned a {type(env).__name__}.")
        _check_runs(env)
        if RELEASE >= (0, 1, 6):
            env.env_id, env.env_args = env.env_id or module, env.env_args or given
        self._sets = API.data_sets(env)
        self._played: dict[str, Played] = {}
        reward_errors.watch()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # Each rollout sets its own address and key. The run has time limits of its own.
        self._openai = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1", timeout=None)
        async with self._openai:
            yield

    async def loaded(self) -> None:
        """Any call is answered only once the package has loaded."""

    async def trial(self) -> tuple[str, bool]:
        for rows in filter(None, reversed(self._sets)):
            if isinstance(self._env, vf.MultiTurnEnv) and self._env.max_turns not in (1, 2):
                self._env.max_turns = 2
            return await Trial().run(self, _described([rows[0]])[0]["row"])
        return "", False

    def completion(self, handle: str) -> Any:
        return self._played[handle].completion

    async def describe(self) -> Json:
        train, held_out = (None if rows is None else _described(rows) for rows in self._sets)
        rubrics = list(_rubrics(self._env.rubric))
        return {
            "train": train,
            "eval": held_out,
            "grouped": any(map(API.is_grouped, rubrics)),
            "uses_model": any(isinstance(rubric, vf.JudgeRubric) for rubric in rubrics),
            "starts_processes": False,
            "notes": [],
        }

    async def rollout(
        self, handle: str, row: Json, own: bool, url: str, key: str, sampled_here: bool = False
    ) -> str | None:
        client = self._openai.with_options(base_url=url, api_key=key)
        if sampled_here:
            Thinking(client)
        row = row if own else _with_preamble(routed(self._env, row)[0], row)
        with reward_errors.playing(key):
            played = self._played[handle] = await API.play(self._env, _restored(row), client)
        if played.error:
            raise played.error
        return played.ending

    async def score(self, handles: list[str]) -> list[Json]:
        group = [self._played[handle] for handle in handles]
        if not any(map(_gives_reward, _rubrics(group[0].env.rubric))):
            raise Outage("Its rubric has no reward function with a weight.")
        return [
            {"error": "; ".join(played.state[reward_errors.KEY])}
            if played.state.get(reward_errors.KEY)
            else {"value": float(reward), "parts": {n: float(v) for n, v in metrics.items()}}
            for played, (reward, metrics) in zip(group, await API.score(group), strict=True)
        ]

    async def release(self, handle: str) -> None:
        if handle in self._played:
            await API.release(self._played.pop(handle))


def _check_runs(env: Any) -> None:
    if RELEASE < (0, 1, 11) and env.message_type != "chat":
        raise Problem("it asks for text completions, and the policy is a chat model.")
    for method in ("evaluate", "generate", "a_generate"):
        if hasattr(vf.Environment, method) and overrides(env, method):
            raise Problem(
                f"it replaces verifiers' {method}(), which runs many tasks at once. Here each "
                "rollout runs alone, so its rewards could differ."
            )


def _gives_reward(rubric: Any) -> bool:
    return any(weight for _, weight in API.weights(rubric)) or API.scores_itself(rubric)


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
    plain = (json.loads(json.dumps(dict(row), default=_as_json)) for row in rows)
    return [{"id": n, "prompt": row.get("prompt") or "", "row": row} for n, row in enumerate(plain)]


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if hasattr(value, "getbands"):  # an image column, which Pillow has decoded
        value.save(file := io.BytesIO(), kind := "TIFF" if value.mode in ("CMYK", "F") else "PNG")
        encoded = base64.b64encode(file.getvalue()).decode()
        return {_IMAGE: f"data:image/{kind.lower()};base64,{encoded}"}
    if not hasattr(value, "isoformat"):  # dates, which verifiers' own runner sends on as text too
        raise Problem(f"its data set holds a {type(value).__name__}, which JSON has no form for.")
    return value.isoformat()


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_restored, value))
    if not isinstance(value, dict):
        return value
    if _BYTES in value:
        return base64.b64decode(value[_BYTES])
    if _IMAGE in value:
        file = io.BytesIO(base64.b64decode(value[_IMAGE].partition(",")[2]))
        return importlib.import_module("PIL.Image").open(file)
    return {name: _restored(item) for name, item in value.items()}


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    routed = [env.rubric for env in getattr(rubric, "env_map", {}).values()]
    for inner in [*getattr(rubric, "rubrics", ()), *routed]:
        yield from _rubrics(inner)
