"""verl's agent loop: the environment's harness runs one rollout against verl's server."""

import asyncio
import importlib
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from typing import Any

from pentagym.bridges.tasks import KEY
from pentagym.bridges.trainers.dataset import split_of
from pentagym.bridges.trainers.rollouts import RolloutRunner, cause, cut_short
from pentagym.bridges.trainers.rows import Generated, LengthLimits, Row, RowSampler, renderer_for
from pentagym.bridges.trainers.versions import check_version
from pentagym.bridges.verl import recipe
from pentagym.core.errors import InputError, ModelFailure, RunError, unknown
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.models.templates.renderer import Renderer
from pentagym.models.token_model import TokenModel

_AGENT_LOOP = "verl.experimental.agent_loop.agent_loop"
_ATTEMPTS = 3


class AgentLoop:
    """verl makes one for each rollout, from `agent_loop.yaml`.

    It has AgentLoopBase's interface but not its constructor, which sets up verl's own renderer.
    """

    def __init__(
        self,
        *,
        environment: str,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        concurrency: int | None = None,
        limits: Mapping[str, float] | None = None,
        **_: Any,
    ) -> None:
        config = trainer_config.config
        options = config.data.get("apply_chat_template_kwargs") or {}
        self._worker = _worker(environment, concurrency, _limits(limits or {}))
        self._renderer = _renderer(tokenizer, json.dumps(dict(options)))
        self._server, self._id = server_manager, uuid.uuid4().hex  # verl routes by this id
        self._steps: list[int] = []
        rollout = config.actor_rollout_ref.rollout
        prompt, response = rollout.prompt_length, rollout.response_length
        context = rollout.max_model_len or prompt + response
        self._lengths = LengthLimits(context, prompt, response, "data.max_prompt_length")

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        key: Any = (row.get("extra_info") or {}).get(KEY)
        task, phase = self._worker.catalog.find(key), split_of(key)
        # Only the V1 trainer's worker numbers its sessions, and only it can do without one.
        if "session_id" in row:
            rollout = Rollout(task, int(row["session_id"]), phase=phase)
            return await self._in_group(row["uid"], rollout, sampling_params)
        for _ in range(_ATTEMPTS):
            rollout = Rollout(task, phase=phase)
            if tokens := await self._run_once(rollout, sampling_params):
                return self._output(rollout, tokens)
        raise RunError(
            f"Task {task.id} failed {_ATTEMPTS} times, and this trainer could only count that as "
            f"0. With trainer.use_v1=True it would be left out. {cause(rollout)}"
        )

    async def _in_group(self, uid: str, rollout: Rollout, params: dict[str, Any]) -> Any:
        """Drop a group with one scored sample, to which verl would give a baseline of 0.

        A prompt's sessions start together in one worker, so all have joined when the first runs.
        """
        group = self._worker.groups.setdefault(uid, [])
        group.append(own := asyncio.create_task(self._run_once(rollout, params)))
        try:
            tokens = await own
            await asyncio.wait(group)
        finally:
            self._worker.groups.pop(uid, None)
        scored = sum(not (t.cancelled() or t.exception() or t.result() is None) for t in group)
        if scored >= (min(2, len(group)) if rollout.phase == "train" else 1):
            return self._output(rollout, tokens) if tokens else []
        if own is not group[0]:
            return []
        # Only an error makes verl mark the group as failed, which its filter and its refill need.
        raise RunError(
            f"Task {rollout.task.id} is left out: {scored} of {len(group)} rollouts were scored."
        )

    async def _run_once(self, rollout: Rollout, params: dict[str, Any]) -> Row | None:
        """The rollout's row, or None after an outage."""
        stops = sorted({*self._renderer.stop_ids, *(params.get("stop_token_ids") or ())})

        async def generate(prompt: list[int], limit: int) -> Generated:
            ours = params | {"max_tokens": limit, "stop_token_ids": stops}
            output = await self._server.generate(self._id, prompt_ids=prompt, sampling_params=ours)
            if output.stop_reason in ("abort", "aborted"):
                raise ModelFailure("verl's server aborted the request.")
            steps = (output.extra_fields.get(f"{end}_global_steps") for end in ("min", "max"))
            self._steps += [step for step in steps if step is not None]
            return list(output.token_ids), list(output.log_probs or ())

        self._steps.clear()
        sampler = RowSampler(generate, self._lengths, rollout.task)
        async with self._worker.slots:
            await self._worker.runner.run(rollout, TokenModel("verl", self._renderer, sampler))
        self._worker.runner.crashes.check("The log has their causes.")
        return sampler.row() if rollout.settled else None

    def _output(self, rollout: Rollout, row: Row) -> Any:
        verl = importlib.import_module(_AGENT_LOOP)
        return verl.AgentLoopOutput(
            prompt_ids=row.prompt_ids,
            response_ids=row.response_ids,
            response_mask=row.mask,
            response_logprobs=row.logprobs,
            reward_score=self._worker.runner.crashes.reward(rollout),
            num_turns=2 * len(rollout.turns),  # verl counts both sides
            metrics=verl.AgentLoopMetrics(),
            extra_fields={
                "reward_extra_info": {"cut_short": float(cut_short(rollout))},
                # The V1 trainer measures staleness by these, and fails without them.
                "min_global_steps": min(self._steps, default=None),
                "max_global_steps": max(self._steps, default=None),
            },
        )


class _Worker:
    """What the rollouts of one process share."""

    def __init__(self, environment: str, concurrency: int | None, limits: Limits) -> None:
        check_version("verl")
        self.catalog = recipe.load(environment)
        self.runner = RolloutRunner(self.catalog.env, limits, concurrency)
        self.slots = asyncio.Semaphore(self.runner.concurrency)
        self.groups: dict[str, list[asyncio.Task[Row | None]]] = {}


_worker = cache(_Worker)


def _limits(given: Mapping[str, float]) -> Limits:
    names = [field.name for field in fields(Limits)]
    for name in given:
        if name not in names:
            raise InputError(f"In agent_loop.yaml: {unknown('limit', name, names)}")
    return Limits(**given)


@cache
def _renderer(tokenizer: Any, options: str) -> Renderer:
    from transformers import GenerationConfig

    ends = None  # the server stops at these too, and such a reply is whole
    if tokenizer.name_or_path:
        with suppress(OSError):  # not every model has a generation config
            ends = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    stop_ids = [ends] if isinstance(ends, int) else ends or []
    return renderer_for(tokenizer, stop_ids, json.loads(options))
