"""Collect and score rollouts: `pentagym eval`."""

import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError, unknown
from pentagym.core.rollout import Rollout
from pentagym.core.settings import EVAL, EvalSettings, Limits, ModelSettings, takes
from pentagym.core.task import Task
from pentagym.environment.environment import Environment, given_tasks
from pentagym.environment.loading import load_environment
from pentagym.models.open import Access, open_model
from pentagym.models.protocols import ChatModel, Sampling
from pentagym.models.templates.stored.resuming import keep_tool_format
from pentagym.models.thinking import run_limit
from pentagym.rollout.collect import FailureWatch, collect, workers_for
from pentagym.rollout.fingerprint import describe_environment, describe_script, name_stages
from pentagym.rollout.old_scores import describe_changed_checks, update_old_scores
from pentagym.rollout.runner import Executor, Runner
from pentagym.rollout.system_file import check_replaceable, read_system
from pentagym.rollout.task_media import check_task_media
from pentagym.runs.cost.prices import Prices, Pricing
from pentagym.runs.cost.spend import measured_seconds, replaced_attempts, timed
from pentagym.runs.folder import RunFolder
from pentagym.runs.logs.turns import logged_turn
from pentagym.runs.summary import Summary, Tally, cost_fields
from pentagym.system.progress import Progress, waiting
from pentagym.system.threads import run_sync
from pentagym.tasks.source import TaskSource, task_bytes


@takes(*EVAL)
def evaluate(
    env: Environment | str | Path,
    model: str | Path | ChatModel,
    *,
    out: str | Path | None = None,
    tasks: Any = None,
    limits: Limits | None = None,
    **keywords: Any,
) -> Summary:
    """Run a model on an environment's held-out tasks, or on its only tasks, and score it.

    The arguments are those of `pentagym eval`. The same call on the same `out` resumes it.
    Raises InputError for bad input, and RunError if the run cannot go on.
    """
    given, at = EvalSettings.pick(keywords), ModelSettings.pick(keywords)
    samples, limit, concurrency = given.samples, given.limit, given.concurrency
    limits, prices = limits or Limits(), Prices.of(given.price, given.price_per_hour)
    env = env if isinstance(env, Environment) else load_environment(env)
    source = choose_tasks(env, tasks, given.split)
    scan = source.scan(limit)
    system = None if given.system is None else read_system(given.system)
    if system is not None:
        check_replaceable(env, islice(source, limit))
    if given.ray and at.base_url is None and isinstance(model, str | Path):
        raise InputError(
            "A local model cannot be sent to Ray workers. Serve it, and use --base-url."
        )
    timeout = limits.call_timeout
    chat = open_with_progress(
        model,
        at.base_url,
        at.api_key,
        timeout,
        at.api,
        at.extra_body,
        at.template_args,
        given.image_size,
    )
    check_task_media(chat, scan.media)
    tool_format = keep_tool_format(chat, out)
    max_tokens = given.max_tokens or run_limit(chat, env.max_tokens, out)
    sampling = Sampling(max_tokens, given.temperature, given.seed)

    identity = chat.describe() | tool_format | describe_script(chat) | asdict(sampling)
    identity |= describe_environment(env) | {"tasks_digest": scan.digest}
    identity |= {"image_size": given.image_size} if given.image_size else {}
    settings: dict[str, Any] = {"samples": samples, "limit": limit, "concurrency": concurrency}
    settings |= _task_settings(env, source, limit, scan.count) | name_stages(env, source)
    settings |= describe_changed_checks(env.reward)
    if system is not None:
        identity["system_digest"] = hashlib.sha256(system.encode()).hexdigest()[:16]
        settings["system_file"] = str(given.system)
    # A server may come back at another address and still be the same model.
    settings |= {"base_url": identity.pop("base_url", None)} | asdict(limits) | asdict(prices)
    pricing = Pricing(prices, identity.get("model"), settings["base_url"])
    allowed = given.allow_code_change
    with RunFolder(out, "eval", identity, settings, allow_code_change=allowed) as folder:
        runner = Runner(env.harness, env.reward, chat, sampling, limits, system=system)
        executor = _make_executor(runner, given.ray, min(concurrency, scan.count * samples))
        job = Evaluation(islice(source, limit), scan.count, samples, concurrency, pricing)
        if folder.record.old_scores:
            stored = islice(source, limit)
            update_old_scores(
                folder, stored, samples, env.reward, limits, allow_code_change=allowed
            )
        folder.record.results = {}  # a run is finished only while it has results
        with timed(folder):
            summary = run_sync(_then_close(job.run(executor, folder, limits), executor))
        if prices.price_per_hour is not None:
            cost = pricing.of_time(measured_seconds(folder.path, folder.record))
            summary = replace(summary, **cost_fields(cost))
        folder.save(**asdict(summary))
    return summary


@dataclass(frozen=True)
class Evaluation:
    """One pass over some tasks. Training uses it too, for the held-out tasks at a `step`."""

    tasks: Iterable[Task]
    count: int
    samples: int
    concurrency: int
    pricing: Pricing | None = None
    step: int | None = None

    async def run(self, executor: Executor, folder: RunFolder, limits: Limits) -> Summary:
        total = self.count * self.samples
        groups = ([Rollout(t, i, step=self.step) for i in range(self.samples)] for t in self.tasks)
        workers = workers_for(executor, self.concurrency, self.count, self.samples)
        tally, watch = Tally(self.samples, self.pricing), FailureWatch(limits.max_failures)

        def on_result(rollout: Rollout) -> None:
            tally.add(rollout)
            progress.advance(earlier=folder.index.scored(rollout) is not None)

        with Progress("Evaluating", total, tally.so_far) as progress:
            started = time.perf_counter()
            await collect(groups, executor, folder, workers, watch, on_result)
            seconds = time.perf_counter() - started
        watch.check()
        for attempt in replaced_attempts(folder.path, self.step) if len(folder.index) else ():
            tally.add_spend(attempt)
        return tally.summary(seconds, str(folder.path))


def choose_tasks(env: Environment, tasks: Any, split: str | None) -> TaskSource:
    if split not in (None, "train", "eval"):
        raise InputError(unknown("split", split, ("train", "eval")))
    if tasks is not None:
        if split is not None:
            raise InputError("Give --tasks or --split, not both.")
        return given_tasks(env, tasks)
    if split == "eval" and env.eval_tasks is None:
        raise InputError("This environment has no eval_tasks.")
    return env.tasks if split == "train" or env.eval_tasks is None else env.eval_tasks


def open_with_progress(
    model: str | Path | ChatModel,
    base_url: str | None,
    api_key: str | None,
    timeout: float,
    api: Access,
    extra_body: Mapping[str, Any] | str | None = None,
    template_args: Mapping[str, Any] | str | None = None,
    image_size: int | None = None,
) -> ChatModel:
    """A local model takes seconds to load, or minutes to download."""
    local = base_url is None and isinstance(model, str | Path)
    with waiting(f"Loading {model}") if local else nullcontext():
        return open_model(
            model, base_url, api_key, timeout, api, extra_body, template_args, image_size
        )


def _task_settings(
    env: Environment, source: TaskSource, limit: int | None, count: int
) -> dict[str, Any]:
    """What `compare` needs to know about the tasks before it gives a verdict."""
    settings: dict[str, Any] = {"held_out": _is_held_out(env, source), "task_count": count}
    settings["limited"] = limit is not None and next(islice(source, limit, None), None) is not None
    settings["training_side"] = source is env.tasks and env.eval_tasks is not None
    if partial := _partial_conversations(env, source, limit):
        settings["partial_conversations"] = partial
    return settings


def _is_held_out(env: Environment, source: TaskSource) -> bool:
    """Whether any task is one of the environment's held-out ones, however it was given."""
    if env.eval_tasks is None or source is env.eval_tasks or source is env.tasks:
        return source is env.eval_tasks
    held_out = {_content_hash(task) for task in env.eval_tasks}
    return any(_content_hash(task) in held_out for task in source)


def _content_hash(task: Task) -> int:
    """The id is left out, as it may be no more than the task's position in a file."""
    return hash(task_bytes(Task(task.messages, task.answer, data=task.data)))


def _partial_conversations(env: Environment, source: TaskSource, limit: int | None) -> list[str]:
    """The logged conversations of which only some turns are to be evaluated."""

    def turns(tasks: Iterable[Task]) -> Counter[str]:
        return Counter(turn.conversation for task in tasks if (turn := logged_turn(task)))

    own = source is env.tasks or source is env.eval_tasks
    if (own and not limit and not source.filters) or not (chosen := turns(islice(source, limit))):
        return []
    whole = turns(replace(source, filters=())) | turns(() if own else env.eval_tasks or ())
    return [name for name, count in chosen.items() if count < whole[name]]


async def _then_close(work: Awaitable[Summary], executor: Executor) -> Summary:
    try:
        return await work
    finally:
        await executor.close()


def _make_executor(runner: Runner, ray: bool | str, max_workers: int) -> Executor:
    if not ray:
        return runner
    from pentagym.rollout.ray.executor import RayExecutor

    return RayExecutor(runner, None if ray is True else ray, max_workers)
