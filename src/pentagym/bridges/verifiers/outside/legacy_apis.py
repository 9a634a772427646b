"""Play and score a rollout as each release's own `vf-eval` does. `API` is this release's way."""

import asyncio
import copy
import json
import re
import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import openai
import verifiers as vf  # type: ignore[import-not-found]

from ...pipes import Json, Outage, Problem, explain

RELEASE = tuple(map(int, re.findall(r"\d+", version("verifiers"))[:3]))

_ENDINGS = {
    "max_turns_reached": "out_of_turns",
    "max_total_completion_tokens_reached": "out_of_tokens",
    "timeout_reached": "out_of_time",
}


@dataclass
class Played:
    env: Any
    state: Any
    completion: Any
    ending: str | None = None
    error: Problem | None = None
    inputs: Any = None


class TupleApi:
    """Up to 0.1.7, where a rollout is a completion and a state."""

    def data_sets(self, env: Any) -> tuple[Any, Any]:
        return (
            None if env.dataset is None else env.get_dataset(),
            None if env.eval_dataset is None else env.get_eval_dataset(),
        )

    def weights(self, rubric: Any) -> list[tuple[Any, float]]:
        return list(zip(rubric.get_reward_funcs(), rubric.get_reward_weights(), strict=False))

    def scores_itself(self, rubric: Any) -> bool:
        return overrides(rubric, "score_rollout") or self.is_grouped(rubric)

    def is_grouped(self, rubric: Any) -> bool:
        return RELEASE < (0, 1, 4) and overrides(rubric, "score_rollouts")

    async def play(self, env: Any, row: Json, client: openai.AsyncOpenAI) -> Played:
        if isinstance(row.get("info"), str):
            row = row | {"info": json.loads(row["info"])}
        columns = {name: [value] for name, value in row.items()}
        columns["prompt"] = [list(map(_as_from_data_set, row["prompt"]))]
        generate = env.a_generate if RELEASE < (0, 1, 6) else env.generate
        made = await generate(columns, client=client, model="policy", score_rollouts=False)
        state, completion = made.state[0], made.completion[0]
        inputs = {"prompt": made.prompt[0], "completion": completion, "answer": made.answer[0]}
        inputs |= {"state": state, "task": made.task[0], "info": made.info[0]}
        if RELEASE >= (0, 1, 6):
            inputs["example_id"] = made.example_id[0]
        inner = env.env_map[made.task[0]] if isinstance(env, vf.EnvGroup) else env
        limited = isinstance(inner, vf.MultiTurnEnv) and 0 < inner.max_turns <= state.get("turn", 0)
        ending = "out_of_turns" if limited and not _was_done(inner, completion) else None
        return Played(env, state, completion, ending, inputs=inputs)

    async def score(self, group: list[Played]) -> list[tuple[float, Json]]:
        rubric = group[0].env.rubric
        if RELEASE >= (0, 1, 4):
            scores = [await rubric.score_rollout(**played.inputs) for played in group]
            return [(score.reward, score.metrics) for score in scores]
        columns = {f"{name}s": [p.inputs[name] for p in group] for name in group[0].inputs}
        scored = await rubric.score_rollouts(**columns, apply_weights=True)
        return [
            (reward, {name: values[n] for name, values in scored.metrics.items()})
            for n, reward in enumerate(scored.reward)
        ]

    async def release(self, played: Played) -> None:
        """These rubrics hold nothing."""


class StateApi:
    """From 0.1.8, where a rollout is a state that holds its trajectory."""

    def data_sets(self, env: Any) -> tuple[Any, Any]:
        if RELEASE < (0, 1, 10):
            return TupleApi().data_sets(env)
        return env.build_dataset(), env.build_eval_dataset()

    def weights(self, rubric: Any) -> list[tuple[Any, float]]:
        return list(zip(rubric.funcs, rubric.weights, strict=True))

    def scores_itself(self, rubric: Any) -> bool:
        return overrides(rubric, "score_group")

    def is_grouped(self, rubric: Any) -> bool:
        if RELEASE >= (0, 1, 14):
            return bool(rubric.has_group_rewards)
        return any(map(rubric._is_group_func, rubric.funcs))  # noqa: SLF001

    async def play(self, env: Any, row: Json, client: openai.AsyncOpenAI) -> Played:
        sampling, started = copy.deepcopy(env.sampling_args), time.monotonic()
        env, row = routed(env, row)
        state = await env.rollout(row, _client(client), "policy", sampling)
        ending = _ENDINGS.get(state.get("stop_condition"))
        played = Played(env, state, state.get("completion"), ending, _problem(state.get("error")))
        # verifiers takes any TimeoutError, a sandbox's too, for the end of the policy's time.
        if ending == "out_of_time" and not _is_late(env, time.monotonic() - started):
            played.error = Problem("The environment raised a TimeoutError before its time limit.")
        if ending == "out_of_turns" and _was_done(env, state["trajectory"][-1]["completion"]):
            played.ending = None
        return played

    async def score(self, group: list[Played]) -> list[tuple[float, Json]]:
        states = [played.state for played in group]
        limit = {"score_sem": asyncio.Semaphore(len(states))} if RELEASE < (0, 1, 10) else {}
        await group[0].env.rubric.score_group(states, **limit)
        return [(state["reward"], state["metrics"] or {}) for state in states]

    async def release(self, played: Played) -> None:
        if RELEASE >= (0, 1, 12):
            await played.env.rubric.cleanup(played.state)


API = TupleApi() if RELEASE < (0, 1, 8) else StateApi()

if RELEASE >= (0, 1, 11):

    class _Client(vf.OpenAIChatCompletionsClient):  # type: ignore[misc]
        """Accepts an empty reply. As an error, it would escape its penalty."""

        async def raise_from_native_response(self, response: Any) -> None:
            """The gateway's replies are well formed."""

        async def from_native_response(self, response: Any) -> Any:
            if thinking := getattr(self.client, "thinking", None):
                thinking.restore(response)  # these releases parse the response themselves
            parsed = await super().from_native_response(response)
            if parsed.message.content is None and not parsed.message.tool_calls:
                parsed.message.content = ""
            return parsed


def _as_from_data_set(message: Json) -> Json:
    """verifiers removes the empty text that a data set adds to an image, and fails without it."""
    if RELEASE < (0, 1, 3) or not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [{"text": None} | p if "image_url" in p else p for p in parts]}


def _client(client: openai.AsyncOpenAI) -> Any:
    return _Client(client) if RELEASE >= (0, 1, 11) else client


def _problem(error: BaseException | None) -> Problem | None:
    """An empty reply, or a tool call that cannot be parsed, is the policy's, so it is scored."""
    if error is None or isinstance(error, vf.ToolParseError | vf.EmptyModelResponseError):
        return None
    return (Outage if isinstance(error, vf.InfraError) else Problem)(explain(error))


def routed(env: Any, row: Json) -> tuple[Any, Json]:
    """Route as `vf-eval` does. A group's own rubric gives 0 to the tasks of a nested group."""
    while isinstance(env, vf.EnvGroup):
        if RELEASE < (0, 1, 14):
            env = env.get_env_for_task(row["task"])
        else:
            name, row, _ = env._route_child_input(row)  # noqa: SLF001
            env = env.get_env_for_name(name)
    return env, row


def overrides(instance: Any, method: str) -> bool:
    return not getattr(instance, method).__module__.startswith("verifiers.")


def _is_late(env: Any, seconds: float) -> bool:
    limit = getattr(env, "timeout_seconds", None)
    return limit is not None and seconds >= limit


def _was_done(env: Any, completion: Any) -> bool:
    """verifiers counts a final answer on the last turn as reaching the limit. We do not."""
    if isinstance(env, vf.ToolEnv):
        return not completion[-1].get("tool_calls")
    return bool(env.max_turns == 1)
