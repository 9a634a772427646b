"""`pentagym train`: check the input, open the back end and the run folder, and run the loop."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError
from pentagym.core.settings import TRAIN, Limits, RlSettings, RunOptions, ServerOptions, takes
from pentagym.core.task import Task
from pentagym.environment.environment import Environment, with_tasks
from pentagym.environment.loading import load_environment
from pentagym.models.pretrained import trained_model
from pentagym.models.protocols import Sampling
from pentagym.models.templates.stored.resuming import keep_tool_format
from pentagym.models.thinking import run_limit
from pentagym.models.token_model import TokenModel
from pentagym.rollout.fingerprint import describe_environment, describe_tasks, name_stages
from pentagym.rollout.old_scores import describe_changed_checks
from pentagym.rollout.runner import Runner
from pentagym.rollout.task_media import check_task_media
from pentagym.runs.folder import RunFolder
from pentagym.system.threads import run_sync
from pentagym.tasks.splits import find_leak, without_held_out
from pentagym.trainer.algorithms import Algorithm
from pentagym.trainer.backend import check_backend, join_devices, open_backend
from pentagym.trainer.batches import BackendSource, RolloutSource
from pentagym.trainer.hyperparameters import algorithm_of, check_model_name, describe_rl
from pentagym.trainer.loop import RlLoop
from pentagym.trainer.servers import find_servers
from pentagym.trainer.tracking.trackers import check_trackers


@dataclass(frozen=True)
class TrainResult:
    reward_before: float | None
    """The mean greedy reward on `eval_tasks`. None without them."""
    reward_after: float | None
    """The same for the last step's model."""
    failed_before: int
    """Held-out rollouts that failed. A crash counts at the reward's floor, an outage not."""
    failed_after: int
    environments: dict[str, dict[str, Any]]
    """For a mixture: the same four figures for each environment."""
    model: str
    """The folder with the last step's model, or with `best` if that was measured to be better."""
    steps: int
    out: str
    stopped: str | None
    """Why it took fewer steps than were asked for."""
    best: dict[str, Any] | None
    """The `step`, `reward`, `failed` and `model` of the best evaluation. Step 0 is the start.

    Without `eval_every`, it is None unless the last model is worse. That reward is the highest of
    several noisy figures, so it flatters its model.
    """


@takes(*TRAIN)
def train(
    env: Environment | str | Path,
    model: str | Path,
    *,
    out: str | Path | None = None,
    tasks: Any = None,
    limits: Limits | None = None,
    **keywords: Any,
) -> TrainResult:
    """Train a model, and measure it on the held-out tasks before and after.

    The arguments are those of `pentagym train`. The same call on the same `out` resumes it, and
    a larger `steps` extends it. Raises InputError for bad input, and RunError if it cannot go on:
    that is a NoSignal if the rewards give nothing to learn from.
    """
    join_devices()
    settings, serving = RlSettings.pick(keywords), ServerOptions.pick(keywords)
    options = RunOptions.pick(keywords | {"limits": limits or Limits()})
    algorithm = algorithm_of(settings)
    check_model_name(model)
    check_backend(settings, algorithm, options, serving)
    env = env if isinstance(env, Environment) else load_environment(env)
    env = env if tasks is None else with_unseen_tasks(env, tasks)
    return _train(env, model, out, algorithm, settings, options, serving)


def _train(
    env: Environment,
    model: str | Path,
    out: str | Path | None,
    algorithm: Algorithm,
    settings: RlSettings,
    options: RunOptions,
    serving: ServerOptions,
) -> TrainResult:
    with_media: list[Task] = []
    identity = describe_tasks(env, with_media) | describe_environment(env)
    identity |= describe_rl(settings, algorithm)
    env = with_tasks(env, without_held_out(env.tasks, env.eval_tasks))
    held_out = _held_out(env, settings, options)
    check_trackers(options.trackers)
    servers = find_servers(serving, options.limits.call_timeout, full=settings.adapter_rank is None)

    # Only now, with the input checked, is it worth waiting for the model to load.
    backend = open_backend(model, settings, algorithm, options.limits.call_timeout, out)
    identity |= keep_tool_format(backend, out)
    if settings.teacher and backend.renderer.dropped_system:
        raise InputError(
            f"{model} was trained with --drop-system. A --teacher scores the student's tokens, so "
            "it would not see the system prompt either."
        )
    policy = TokenModel(backend.describe()["model"], backend.renderer, backend.sampler())
    check_task_media(policy, with_media, on_servers=bool(servers))
    limit = identity["max_tokens"] = settings.max_tokens or run_limit(policy, env.max_tokens, out)
    settings = replace(settings, max_tokens=limit)
    sampling = Sampling(settings.max_tokens, settings.temperature, settings.seed)
    runner = Runner(env.harness, env.reward, policy, sampling, options.limits)
    urls = ", ".join(server.routes.address.base_url for server in servers)
    may_change = options.describe() | name_stages(env, env.tasks)
    may_change |= describe_changed_checks(env.reward) | ({"base_url": urls} if urls else {})
    identity, allowed = backend.describe() | identity, options.allow_code_change
    with (
        RunFolder(out, "train", identity, may_change, allow_code_change=allowed) as folder,
        ExitStack() as stack,
    ):
        source: RolloutSource = BackendSource(backend, runner)
        if servers:
            from pentagym.trainer.servers.source import open_source

            opening = open_source(backend, runner, servers, serving.ray, folder.path, options)
            source = stack.enter_context(opening)
        run_sync(RlLoop(env, backend, source, folder, algorithm, settings, options).run(held_out))
        return _result(folder, options)


def _held_out(env: Environment, settings: RlSettings, options: RunOptions) -> list[Task]:
    held_out = list(islice(env.eval_tasks or (), settings.eval_limit))
    if options.eval_every and not held_out:
        raise InputError(
            "--eval-every needs held-out tasks, and the environment has no eval_tasks."
        )
    return held_out


def with_unseen_tasks(env: Environment, tasks: Any) -> Environment:
    other = with_tasks(env, tasks)
    if leak := find_leak(other.tasks, other.eval_tasks):
        raise InputError(f"{leak} They may not be trained on.")
    return other


def _figures(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {
        "reward_before": before.get("mean_reward"),
        "reward_after": after.get("mean_reward"),
        "failed_before": before.get("failed", 0),
        "failed_after": after.get("failed", 0),
    }


def _result(folder: RunFolder, options: RunOptions) -> TrainResult:
    results = folder.record.results
    before, after, best = (results.get(name) or {} for name in ("before", "after", "best"))
    model, kept = trained_model(folder.path), folder.path / "best"
    return TrainResult(
        **_figures(before, after),
        environments={
            name: _figures(before["environments"].get(name, {}), part)
            for name, part in after.get("environments", {}).items()
        },
        model=str(model),
        steps=results["steps"],
        out=str(folder.path),
        stopped=results["stopped"],
        best=best | {"model": str(kept)}
        if best and (options.eval_every or model == kept)
        else None,
    )
