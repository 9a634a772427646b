"""One long `eval` of the task, which is fed a sample for each rollout.

So limits, sandboxes, tools and scoring are Inspect's own, and a rollout pays for no start-up.
"""
# mypy: disable-error-code="import-not-found, misc"

import asyncio
import contextvars
import copy
import itertools
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai import SampleSource, enqueue_sample, eval_async, task_with
from inspect_ai._eval.task.images import capture_task_input_media, materialize_sample_input
from inspect_ai._util.dotenv import init_dotenv
from inspect_ai._util.logger import init_logger
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.log._samples import active_samples
from inspect_ai.model import messages_from_openai

from ...pipes import Outage, explain, serve
from . import models, tasks
from .models import Attempt, attempts
from .rewards import Rewards

Json = dict[str, Any]

# An eval keeps every sample's scores until it ends.
_SAMPLES_PER_EVAL = 1000
_UNLIMITED = 100_000
_SETTINGS = {
    "ctl_server": False,
    "fail_on_error": False,
    "log_realtime": False,
    "log_samples": False,
    "max_connections": _UNLIMITED,
    "max_retries": 0,
    "max_samples": _UNLIMITED,
    "score_display": False,
}


class Service:
    def __init__(
        self,
        logs: str,
        file: str | None,
        name: str,
        arguments: dict[str, str],
        reward: str | None,
        policy_roles: list[str],
        unsafe: bool,
    ) -> None:
        init_dotenv()
        init_logger("error", trace_dir=Path(logs))
        self._logs, self._policy = logs, models.install(policy_roles)
        self._task, self._code = tasks.load(file, name, arguments)
        self._samples = tasks.samples_of(self._task)
        self._listed = {id_: tasks.listed(sample) for id_, sample in self._samples.items()}
        tasks.check(self._task, unsafe)
        self._rewards = Rewards(self._task, reward)
        self._feed: _Feed | None = None
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        yield
        if self._feed is not None:
            await self._feed.finish()

    async def describe(self) -> Json:
        task, notes = self._task, list(self._rewards.notes)
        if task.early_stopping is not None:
            notes.append("Its early stopping is not applied, so every sample runs.")
        sandboxes = 2 * (os.cpu_count() or 1) if tasks.sandboxes(task) else None
        return {
            "name": task.name,
            "code": self._code,
            "version": inspect_ai.__version__,
            "reward": self._rewards.name,
            "slots": task.max_samples or sandboxes,
            "notes": notes,
            "samples": list(self._listed.values()),
        }

    async def trial(self) -> Json:
        """Play the first sample with a fixed reply, to find what would go wrong with any model."""
        attempt = Attempt(None, {"policy": "", "judge": ""})
        sample = await self._play(next(iter(self._samples.values())), 1, attempt)
        if self._feed is not None:
            await self._feed.finish()  # so that the sample's first epoch can be run again
        scored, refusal = self._rewards.of(sample), None
        if not attempt.requests:
            cause = f"it fails with {sample.error.message}" if sample.error else "it ends"
            refusal = f"Before its first call to the model, {cause}."
        elif not (attempt.sent[True] or sample.error):  # another model's fixed reply may not do
            refusal = (
                f"It never calls the policy, only {', '.join(attempt.others)}. Name the roles that "
                "the policy plays with --arg policy_roles=ROLE."
            )
        elif scored["unknown"] and not attempt.others:
            names = ", ".join(scored["parts"]) or "none"
            refusal = f"{scored['unscored']} Choose with --arg reward=NAME, from: {names}."
        called = {"others": list(attempt.others), "graders": list(attempt.graders)}
        return called | {"requests": attempt.requests, "refusal": refusal}

    async def queued(self, key: str, waiting: bool) -> None:
        """The rollout whose policy has this key has joined or left a queue."""
        for attempt in attempts.values():
            if attempt.keys["policy"] == key:
                (attempt.clocks.stop if waiting else attempt.clocks.start)()

    async def rollout(self, row: Json, epoch: int, url: str, keys: dict[str, str | None]) -> Json:
        if "digest" not in row:
            given = await _sample_from(row)
        elif self._listed.get(row["id"], {}).get("digest") == row["digest"]:
            given = self._samples[row["id"]]
        else:
            return {"changed": True, "output": "", "graders": []}
        sample = await self._play(given, epoch, attempt := Attempt(url, keys))
        limit = sample.limit
        if limit and limit.type in ("time", "working") and attempt.interrupted > limit.limit / 2:
            attempt.outage = (
                "A model call took over half of the task's time limit, and had no reply."
            )
        return self._rewards.of(sample) | {
            "changed": False,
            "output": sample.output.completion,
            "limit": limit and limit.type,
            "error": sample.error and sample.error.message,
            "error_is_outage": attempt.ended_by_outage,
            "scoring_failed": attempt.scoring_failed and sample.error is not None,
            "outage": attempt.outage,
            "others": list(attempt.others),
            "graders": list(attempt.graders),
        }

    async def _play(self, sample: Sample, epoch: int, attempt: Attempt) -> EvalSample:
        try:
            # Inspect reads the files and URLs only of samples that it had from the start.
            sample = await materialize_sample_input(sample, capture_task_input_media([sample]))
        except Exception as error:
            raise Outage(f"Cannot read the sample's media: {explain(error)}") from None
        async with self._starting:
            if self._feed is not None and self._feed.is_spent():
                await self._feed.finish()
            if self._feed is None or self._feed.running.done():
                self._feed = _Feed(self._evaluate)
            key = await self._feed.send(sample, epoch, attempt)
        try:
            return await attempt.done
        except asyncio.CancelledError:
            _cancel(key)
            raise

    async def _evaluate(self, feed: "_Feed") -> Any:
        task = task_with(copy.copy(self._task), dataset=feed)
        scorers = map(models.watched, self._task.scorer)
        task.scorer = dict(zip(self._rewards.scorers, scorers, strict=True))
        task.model = task.epochs = task.epochs_reducer = None
        task.early_stopping = task.checkpoint = None
        (log,) = await eval_async(task, self._policy, log_dir=self._logs, **_SETTINGS)
        return log


class _Feed(SampleSource):
    """The samples of one eval."""

    def __init__(self, evaluate: Any) -> None:
        self._used: set[tuple[str, int]] = set()
        self._context = asyncio.Future[contextvars.Context | None]()
        self._wake, self._open = asyncio.Event(), True
        self._ending = "Inspect's eval ended early"
        self.running = asyncio.create_task(self._run(evaluate))

    def is_spent(self) -> bool:
        return len(self._used) >= _SAMPLES_PER_EVAL and not attempts

    async def send(self, sample: Sample, epoch: int, attempt: Attempt) -> tuple[str, int]:
        context = await asyncio.shield(self._context)
        if context is None or self.running.done():
            raise Outage(self._ending)
        keys = ((str(sample.id), number) for number in itertools.count(epoch))
        self._used.add(key := next(key for key in keys if key not in self._used))
        attempts[key] = attempt
        context.run(enqueue_sample, sample, epoch=key[1])
        self._wake.set()
        return key

    async def finish(self) -> None:
        """Lets Inspect remove its sandboxes."""
        self._open = False
        self._wake.set()
        await asyncio.wait([self.running])

    async def next_samples(self) -> list[Sample] | None:
        """Inspect calls this only when it is idle, so `send` adds samples in this context."""
        if not self._context.done():
            self._context.set_result(contextvars.copy_context())
        if self._open:
            await self._wake.wait()
            self._wake.clear()
        return [] if self._open else None

    async def sample_complete(self, sample: EvalSample) -> None:
        if not (done := attempts.pop((str(sample.id), sample.epoch)).done).done():
            done.set_result(sample)

    async def sample_abandoned(self, sample: Sample, epoch: int) -> None:
        _fail((str(sample.id), epoch), "Inspect abandoned the sample.")

    async def _run(self, evaluate: Any) -> None:
        try:
            log = await evaluate(self)
            self._ending += f": {log.error.message}" if log.error else "."
        except Exception as error:
            self._ending += f": {explain(error)}"
        finally:
            if not self._context.done():
                self._context.set_result(None)
            for key in list(attempts):
                _fail(key, self._ending)


def _fail(key: tuple[str, int], reason: str) -> None:
    if not (done := attempts.pop(key).done).done():
        done.set_exception(Outage(reason))


def _cancel(key: tuple[str, int]) -> None:
    """A sample that has not started yet is tried again in a moment."""
    for active in active_samples():
        if (str(active.sample.id), active.epoch) == key:
            active.interrupt("cancel")
            return
    if key in attempts and attempts[key].done.cancelled():
        asyncio.get_running_loop().call_later(0.1, _cancel, key)


async def _sample_from(row: Json) -> Sample:
    """A task of the user's own, from `--tasks`."""
    prompt, answer, data = row["prompt"], row["answer"], row["data"]
    return Sample(
        input=prompt if isinstance(prompt, str) else await messages_from_openai(prompt),
        target=[*map(str, answer)] if isinstance(answer, list) else str(answer or ""),
        choices=data.pop("choices", None),
        id=row["id"],
        metadata=data,
    )


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="pentagym-inspect-") as logs:
        serve(partial(Service, logs))
