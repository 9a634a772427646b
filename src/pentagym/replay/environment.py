"""`traces:RUN`: each logged assistant turn is a task, and no tool is ever run."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Literal

from pentagym.core import defaults, secrets
from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.core.task import Task
from pentagym.environment import Environment
from pentagym.harness.episode import Episode
from pentagym.models.named import open_model
from pentagym.models.protocols import ChatModel
from pentagym.models.scripted import ScriptedModel
from pentagym.replay.agreement import Agreement
from pentagym.replay.turns import count_turns, turn_tasks
from pentagym.reward.judge_model import JudgeModel
from pentagym.rollout.curation import Curated, Curation, Side
from pentagym.rollout.logged_turns import logged_reply
from pentagym.rollout.progress import say

_JUDGE_MAX_TOKENS = 1024


def find(address: str) -> Callable[..., Environment]:
    if not address:
        raise InputError("Name a run folder, as in traces:runs/logs. `pentagym import` makes one.")

    def make(
        min_reward: float | None = None,
        max_logged_turns: int | None = None,
        drop_errors: bool = False,
        eval_side: Literal["test", "validation"] = "test",
        judge: str | None = None,
        judge_base_url: str | None = None,
        judge_api_key_env: str | None = None,
    ) -> Environment:
        chat = open_judge(judge, judge_base_url, judge_api_key_env)
        curated = Curated(address, Curation(min_reward, max_logged_turns, drop_errors))
        say(f"Conversations: {curated.tally()}.")
        for warning in curated.warnings:
            say(f"Warning: {warning}")
        say(f"Turns: {count_turns(curated, with_text=chat is not None).tally()}.")
        say("The reward is agreement with the logged turn, not task success.")
        return turn_environment(curated, eval_side=eval_side, judge=chat)

    return make


def turn_environment(
    curated: Curated, *, eval_side: Side, judge: ChatModel | None = None
) -> Environment:
    """Without a judge, turns in words are left out. `count_turns` says how many."""
    with_text = judge is not None
    return Environment(
        turn_tasks(curated, "train", with_text=with_text),
        eval_tasks=turn_tasks(curated, eval_side, with_text=with_text),
        harness=_one_turn,
        reward=Agreement(None if judge is None else JudgeModel(judge, _JUDGE_MAX_TOKENS, 0.0)),
        reference=_as_logged,
    )


def most_common_tool(curated: Curated) -> ScriptedModel:
    """A baseline that always calls the training side's commonest tool, in its commonest way."""
    tasks = turn_tasks(curated, "train", with_text=False)
    names = Counter(call["name"] for task in tasks for call in task.answer)
    if not names:
        raise InputError(f"No training conversation in {curated.run} calls a tool.")
    name = names.most_common(1)[0][0]
    calls = (call for task in tasks for call in task.answer if call["name"] == name)
    arguments = Counter(json.dumps(call["arguments"], sort_keys=True) for call in calls)
    reply = {"name": name, "arguments": arguments.most_common(1)[0][0]}
    return ScriptedModel(lambda messages: reply)


async def _one_turn(episode: Episode) -> None:
    await episode.chat(episode.task.messages, tools=episode.task.data.get("tools", ()))


def _as_logged(task: Task, messages: list[Message]) -> Message:
    return logged_reply(task)


def open_judge(
    name: str | None,
    base_url: str | None,
    variable: str | None,
    timeout: float = defaults.CALL_TIMEOUT,
    spell: Callable[[str], str] = str,
) -> ChatModel | None:
    """`spell` turns an argument's name into what the user wrote, for the errors."""
    judge, url, key = map(spell, ("judge", "judge_base_url", "judge_api_key_env"))
    if variable is not None and base_url is None:
        raise InputError(f"{key} goes with {url}.")
    if name is None:
        if base_url is not None:
            raise InputError(f"{url} goes with {judge}, the name of the judge's model.")
        return None
    api_key = None if variable is None else secrets.from_variable(variable, key)
    return open_model(name, base_url, api_key, timeout)
