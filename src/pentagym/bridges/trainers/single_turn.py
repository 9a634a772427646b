"""A data set and a plain reward function, for a GRPOTrainer that has no `rollout_func`."""

import os
from copy import copy
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from pentagym.bridges.crashes import Crashes
from pentagym.bridges.tasks import KEY, Split
from pentagym.bridges.trainers.dataset import Catalog, key_of, text_messages, valid_utf8
from pentagym.bridges.trainers.rollouts import Background, RolloutRunner, cause
from pentagym.bridges.trainers.rows import renderer_for
from pentagym.core.errors import InputError, RunError, require
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.environment.environment import Environment
from pentagym.models.controls import emulate_controls
from pentagym.models.protocols import ChatModel, Completion, Request

Prompt = list[dict[str, str]]

_PLACEHOLDER = Completion(Message("assistant", "?"))


class SingleTurn:
    """For environments whose harness makes one model call, with no tools.

    The trainer samples by itself. The harness is run once to learn each task's prompt, and again
    with each completion as the model's reply, so the reward sees the rollout that it always does.
    """

    def __init__(
        self,
        env: Environment | str | Path,
        tokenizer: Any,
        *,
        limits: Limits | None = None,
        concurrency: int | None = None,
    ) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError("SingleTurn needs a task's samples together, so use one process.")
        self._catalog, self._renderer = Catalog(env), renderer_for(tokenizer)
        self._runner = RolloutRunner(self._catalog.env, limits, concurrency)
        unscored = copy(self._catalog.env)
        unscored.reward = lambda _: 0.0
        self._prober = RolloutRunner(unscored, limits, concurrency)
        self._background = Background(self._runner.close)

    def dataset(self, split: Split = "train") -> Any:
        """A `datasets.Dataset` whose prompts are what the harness sends, system prompt and all."""
        tasks = self._catalog.tasks(split)
        probes = {task.id: Rollout(task) for task in tasks}
        groups = [[probe] for probe in probes.values()]
        probing = self._prober.run_groups(groups, lambda _: _OneReply(None, _PLACEHOLDER))
        self._background.run(probing)
        if broken := next((probe for probe in probes.values() if not probe.turns), None):
            raise RunError(f"Cannot find the prompt of task {broken.task.id}. {cause(broken)}")
        rows = [
            {
                "prompt": text_messages(probes[task.id].turns[0].inputs),
                "task_id": valid_utf8(task.id),
                KEY: key_of(task, split),
                "pentagym_row": row,
            }
            for row, task in enumerate(tasks)
        ]
        return require("datasets", "data").Dataset.from_list(rows)

    def reward(
        self, *, prompts: list[Prompt], completion_ids: list[list[int]], **columns: Any
    ) -> list[float]:
        """The reward function. An outage gets its group's mean, and so no advantage."""
        tasks = [self._catalog.find(key) for key in columns.get(KEY, [None])]
        groups: list[list[Rollout]] = []
        models = {}
        for _, indices in groupby(range(len(tasks)), columns["pentagym_row"].__getitem__):
            groups.append([])
            for sample, at in enumerate(indices):
                groups[-1].append(rollout := Rollout(tasks[at], sample, phase="train"))
                completion = self._read(prompts[at], completion_ids[at])
                models[id(rollout)] = _OneReply(prompts[at], completion)
        self._background.run(self._runner.run_groups(groups, lambda r: models[id(r)]))
        return _rewards(groups, self._runner.crashes)

    def close(self) -> None:
        """Stop what the environment has started. This also happens when the program ends."""
        self._background.close()

    def _read(self, prompt: Prompt, ids: list[int]) -> Completion:
        messages = [Message(message["role"], message["content"]) for message in prompt]
        # These releases stop only at the tokenizer's end of text, which may not be the turn's.
        ended = next((at for at, id_ in enumerate(ids, 1) if id_ in self._renderer.stop_ids), None)
        ids = ids[:ended]
        reply = self._renderer.parse(ids, self._renderer.prompt_ids(messages), cut=not ended)
        return Completion(reply, "end" if ended else "token_limit", model="trl")


class _OneReply(ChatModel):
    """A chat model that answers one call, with what the trainer sampled for that very prompt."""

    def __init__(self, prompt: Prompt | None, completion: Completion) -> None:
        self._prompt, self._completion = prompt, completion
        self._called = False

    def describe(self) -> dict[str, str]:
        return {"model": "trl"}

    async def complete(self, request: Request) -> Completion:
        return await emulate_controls(request, self._sample)

    async def _sample(self, request: Request) -> Completion:
        if self._called or request.tools or any(m.tool_calls for m in request.messages):
            raise InputError(
                f"This environment {'calls the model again' if self._called else 'has tools'}, "
                "and a plain reward function sees one reply. Use a current release, and `Bridge`."
            )
        if self._prompt is not None and text_messages(request.messages) != self._prompt:
            raise InputError(
                "The harness sent another prompt than the data set's, which the trainer sampled "
                "from. A plain reward function needs the same prompt each time."
            )
        self._called = True
        return self._completion

    async def close(self) -> None:
        """There is nothing to release."""


def _rewards(groups: list[list[Rollout]], crashes: Crashes) -> list[float]:
    """Give an outage its group's mean, as these releases of TRL would turn a None into 0."""
    given = [list(map(crashes.reward, group)) for group in groups]
    scored = [[reward for reward in group if reward is not None] for group in given]
    everything = [reward for rewards in scored for reward in rewards]
    if not (everything and crashes.any_scored):
        raise RunError(f"Every rollout of this batch failed. The first: {cause(groups[0][0])}")
    return [
        fmean(rewards or everything) if reward is None else reward
        for group, rewards in zip(given, scored, strict=True)
        for reward in group
    ]
