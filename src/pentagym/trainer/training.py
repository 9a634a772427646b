"""Train a model on an environment: `pentagym train`."""

import logging
from copy import copy
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.limits import Limits, check_count
from pentagym.environment import Environment
from pentagym.loading import load_environment
from pentagym.rollout.event_loop import run_sync
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.identity import describe_environment
from pentagym.tasks.fingerprint import task_bytes
from pentagym.tasks.source import as_source
from pentagym.trainer.settings import Settings


@dataclass(frozen=True)
class TrainResult:
    reward_before: float | None
    """Greedy, on `eval_tasks`. None without them."""
    reward_after: float | None
    failed_before: int
    """Held-out rollouts that failed, and so are not in the reward."""
    failed_after: int
    environments: dict[str, dict[str, Any]]
    """For a mixture: the same four figures for each environment."""
    model: str
    """The folder with the trained model."""
    steps: int
    out: str


def train(
    env: Environment | str | Path,
    model: str | Path,
    *,
    out: str | Path | None = None,
    tasks: Any = None,
    steps: int = defaults.STEPS,
    tasks_per_step: int = defaults.TASKS_PER_STEP,
    samples: int = defaults.SAMPLES,
    max_tokens: int | None = None,
    temperature: float = 1.0,
    lr: float | None = None,
    lora_rank: int = defaults.LORA_RANK,
    full: bool = False,
    seed: int = 0,
    eval_limit: int | None = None,
    concurrency: int = defaults.TRAIN_CONCURRENCY,
    limits: Limits | None = None,
) -> TrainResult:
    """Train a local model with GRPO, and measure it on the held-out tasks before and after.

    The arguments are those of `pentagym train`. The same call on the same `out` resumes it, and
    a larger `steps` extends it. Raises InputError for bad input, and RunError if it cannot go on.
    """
    check_count(steps=steps, concurrency=concurrency)
    if not isinstance(model, str | Path):
        raise InputError("Training needs the weights: give a Hugging Face id or a folder.")
    env = env if isinstance(env, Environment) else load_environment(env)
    env = env if tasks is None else _with_tasks(env, tasks)
    limits = limits or Limits()
    settings = Settings(
        tasks_per_step=tasks_per_step,
        samples=samples,
        max_tokens=env.max_tokens if max_tokens is None else max_tokens,
        temperature=temperature,
        lr=lr if lr is not None else defaults.FULL_LR if full else defaults.LORA_LR,
        lora_rank=None if full else lora_rank,
        seed=seed,
        eval_limit=eval_limit,
    )
    identity = _describe_tasks(env) | describe_environment(env) | asdict(settings)
    if leak := _leak(env):
        logging.getLogger("pentagym").warning("%s That flatters the held-out reward.", leak)
    held_out = list(islice(env.eval_tasks or (), eval_limit))

    # Only now, with the input checked, is it worth waiting for torch.
    from pentagym.models.local.chat import LocalModel
    from pentagym.trainer.loop import Loop

    local = LocalModel(model, lora_rank=settings.lora_rank, full=full, seed=seed)
    free = {"steps": steps, "concurrency": concurrency} | asdict(limits)
    with RunFolder(out, "train", local.describe() | identity, free) as folder:
        run_sync(Loop(env, local, folder, settings, limits, concurrency).run(steps, held_out))
        return _result(folder, steps)


def _with_tasks(env: Environment, tasks: Any) -> Environment:
    other = copy(env)
    other.tasks = as_source(tasks, None)
    if leak := _leak(other):
        raise InputError(f"{leak} They may not be trained on.")
    return other


def _leak(env: Environment) -> str | None:
    held_out = {task_bytes(replace(task, id="")) for task in env.eval_tasks or ()}
    leaked = [t.id for t in env.tasks if held_out and task_bytes(replace(t, id="")) in held_out]
    if not leaked:
        return None
    return f"{len(leaked):,} of the training tasks, such as {leaked[0]!r}, are held-out tasks too."


def _describe_tasks(env: Environment) -> dict[str, Any]:
    held_out = None if env.eval_tasks is None else env.eval_tasks.scan().digest
    return {"tasks_digest": env.tasks.scan().digest, "eval_tasks_digest": held_out}


def _figures(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {
        "reward_before": before.get("mean_reward"),
        "reward_after": after.get("mean_reward"),
        "failed_before": before.get("failed", 0),
        "failed_after": after.get("failed", 0),
    }


def _result(folder: RunFolder, steps: int) -> TrainResult:
    before, after = (folder.run["results"].get(name, {}) for name in ("before", "after"))
    return TrainResult(
        **_figures(before, after),
        environments={
            name: _figures(before["environments"].get(name, {}), part)
            for name, part in after.get("environments", {}).items()
        },
        model=str(folder.path / "model"),
        steps=steps,
        out=str(folder.path),
    )
