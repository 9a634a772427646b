"""Train on any environment with TRL's GRPOTrainer. See docs/trainers.md."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from pentagym.bridges.tasks import KEY, Split
from pentagym.bridges.trainers.dataset import Catalog, key_of, text_messages, valid_utf8
from pentagym.bridges.trainers.rollouts import Background, RolloutRunner, cause, cut_short
from pentagym.bridges.trainers.rows import Row, RowSampler, renderer_for
from pentagym.bridges.trainers.trl_generator import Generator
from pentagym.bridges.trainers.versions import check_version
from pentagym.core.errors import InputError, require
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.core.task import Task
from pentagym.environment.environment import Environment
from pentagym.models.templates.renderer import Renderer
from pentagym.models.token_model import TokenModel
from pentagym.reward.group import needs_group

__all__ = ["Bridge"]


class Bridge:
    """An environment, or its address, as the three things that GRPOTrainer takes.

    gym = Bridge("calculator")
    GRPOTrainer(model, gym.reward, args, gym.dataset(), rollout_func=gym.rollout).train()
    """

    def __init__(
        self,
        env: Environment | str | Path,
        *,
        limits: Limits | None = None,
        concurrency: int | None = None,
    ) -> None:
        check_version("trl")
        self._catalog = Catalog(env)
        self._runner = RolloutRunner(self._catalog.env, limits, concurrency)
        self._background = Background(self._runner.close)
        self._prepared: tuple[Any, Renderer] | None = None

    def dataset(self, split: Split = "train") -> Any:
        """A `datasets.Dataset` with a row for each task. It may be filtered or shuffled."""
        rows = [
            {"prompt": _prompt(task, split), "task_id": valid_utf8(task.id)}
            for task in self._catalog.tasks(split)
        ]
        return require("datasets", "data").Dataset.from_list(rows)

    def rollout(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """The `rollout_func`: one rollout for each prompt, which TRL has already repeated."""
        if self._prepared is None or self._prepared[0] is not trainer:
            self._prepared = trainer, self._prepare(trainer)
        renderer = self._prepared[1]
        generator = Generator(trainer, renderer.stop_ids)
        groups = self._groups(prompts, trainer)
        rollouts = [rollout for group in groups for rollout in group]
        samplers = {id(r): RowSampler(generator, generator.lengths, r.task) for r in rollouts}

        def model_for(rollout: Rollout) -> TokenModel:
            return TokenModel("trl", renderer, samplers[id(rollout)])

        with self._background.start(self._runner.run_groups(groups, model_for)) as work:
            generator.serve(self._background, work)
        # TRL needs a row even for an outage. With no reward and a mask of 0, it teaches empty.
        stop = [min(renderer.stop_ids)]
        empty = Row(stop, stop, [0], [0.0])
        rows = [samplers[id(r)].row() if r.settled else empty for r in rollouts]
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.response_ids for row in rows],
            "env_mask": [row.mask for row in rows],
            "logprobs": [row.logprobs for row in rows] if trainer.use_vllm else None,
            "pentagym": [_outcome(r, self._runner.crashes.reward(r)) for r in rollouts],
        }

    def reward(
        self,
        *,
        pentagym: list[dict[str, Any]] | None = None,
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        """The reward function. TRL leaves a None out of its group's baseline."""
        if pentagym is None:
            raise InputError("This reward needs the bridge's rollouts: pass rollout_func too.")
        for name in ("failed", "cut_short", "turns"):
            log_metric(f"pentagym/{name}", fmean(outcome[name] for outcome in pentagym))
        return [outcome["reward"] for outcome in pentagym]

    def close(self) -> None:
        """Stop what the environment has started. This also happens when the program ends."""
        self._background.close()

    def _prepare(self, trainer: Any) -> Renderer:
        if trainer.tools or trainer.environment_factories:
            raise InputError(
                "With `tools` or `environment_factory`, TRL ignores the bridge's mask. Give the "
                "tools to the environment's harness instead."
            )
        rewards = [getattr(inspect.unwrap(f), "__func__", None) for f in trainer.reward_funcs]
        if rewards != [type(self).reward]:
            raise InputError(
                "With another reward function, a failed rollout would be scored as an empty reply. "
                "Pass only the bridge's, and combine rewards in the environment with pg.Rubric."
            )
        _check_sampling(trainer.args)
        renderer = renderer_for(
            trainer.processing_class, trainer.eos_token_ids, trainer.chat_template_kwargs
        )
        # Or TRL would take a row that ends on any other stop id for a truncated one.
        trainer.eos_token_ids = [*dict.fromkeys([*trainer.eos_token_ids, *renderer.stop_ids])]
        return renderer

    def _groups(self, prompts: list[Any], trainer: Any) -> list[list[Rollout]]:
        training = trainer.model.training
        size = trainer.num_generations if training else trainer.num_generations_eval
        if len(prompts) % size and needs_group(self._catalog.env.reward):
            raise InputError(
                f"This reward compares a task's {size} samples, but TRL has split them between "
                f"processes, {len(prompts)} rollouts to each. Make that a multiple of {size}."
            )
        first = trainer.accelerator.process_index * len(prompts)
        step = trainer.state.global_step + training
        new_rollout = partial(Rollout, phase="train" if training else "eval", step=step)
        return [
            [new_rollout(self._catalog.find(_key(prompt)), at % size) for at, prompt in group]
            for _, group in groupby(enumerate(prompts, first), lambda pair: pair[0] // size)
        ]


def _check_sampling(args: Any) -> None:
    """From a `rollout_func`, TRL scores each token over the whole vocabulary at its temperature."""
    more = args.generation_kwargs or {}
    structured = args.vllm_structured_outputs_regex is not None or "structured_outputs" in more
    if structured and args.use_vllm and args.vllm_importance_sampling_correction:
        raise InputError(
            "With structured outputs, TRL's importance ratio for a rollout_func is near 0, so "
            "empty would be learnt. Set vllm_importance_sampling_correction=False."
        )
    neutral = {"temperature": args.temperature, "top_p": 1, "repetition_penalty": 1}
    neutral |= {"top_k": 0, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
    for name, plain in neutral.items():
        value = more.get(name, getattr(args, name, None))
        if value not in (None, plain) and (name, value) != ("top_k", -1):
            logging.getLogger("pentagym").warning(
                "With %s=%s, tokens are not drawn from the distribution that TRL scores, and it "
                "cannot correct for that in a rollout_func. Leave it off for an unbiased update.",
                name,
                value,
            )


def _prompt(task: Task, split: Split) -> list[dict[str, str]]:
    """Only this column reaches a `rollout_func`, so it holds the key. The text is for logs."""
    return [message | {KEY: key_of(task, split)} for message in text_messages(task.messages)]


def _key(prompt: Any) -> object:
    return None if isinstance(prompt, str) else prompt[-1].get(KEY)


def _outcome(rollout: Rollout, reward: float | None) -> dict[str, Any]:
    return {
        "reward": reward,
        "failed": rollout.status.failed,
        "error": cause(rollout) if rollout.status.failed else None,
        "cut_short": cut_short(rollout),
        "turns": len(rollout.turns),
    }
