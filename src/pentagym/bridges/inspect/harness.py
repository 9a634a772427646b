"""The harness and the reward. Inspect solves and scores a sample in one call to its process."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from pentagym.bridges.children import route_to
from pentagym.bridges.pipes import Child, Json, Outage, Problem
from pentagym.core import jsonio
from pentagym.core.description import Description
from pentagym.core.dialects.chat import write_message
from pentagym.core.errors import (
    Crash,
    Failure,
    InputError,
    LimitReached,
    PentagymError,
    RewardCrash,
    RewardFailure,
    describe,
)
from pentagym.core.rollout import Rollout, Score, Usage
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.episode import Episode
from pentagym.harness.side_models import SideCallRefused
from pentagym.models.protocols import ChatModel, Completion, Request
from pentagym.models.scripted import ScriptedModel
from pentagym.models.thinking import complete_with_reasoning
from pentagym.system import threads
from pentagym.system.clock import TimeLimit, calling_model, holding

SAMPLE = "inspect"
"""The field of a task's data that holds a digest of Inspect's sample, which stays in Inspect."""

_LIMITS = {
    "context": Status.OUT_OF_CONTEXT,
    "message": Status.OUT_OF_TURNS,
    "time": Status.OUT_OF_TIME,
    "token": Status.OUT_OF_TOKENS,
    "turn": Status.OUT_OF_TURNS,
    "working": Status.OUT_OF_TIME,
}
_NEVER_SECONDS = 1e7


@dataclass(frozen=True, slots=True)
class _Outcome:
    """The rollout's state."""

    score: Score | Failure


class TaskHarness:
    def __init__(
        self,
        child: Child,
        identity: Json,
        slots: int | None,
        judge: ChatModel | None,
        one_judge: bool = False,
    ) -> None:
        self._child, self._identity, self._slots, self._judge = child, identity, slots, judge
        self._one_judge = one_judge
        self.uses_model = not isinstance(judge, ScriptedModel | None)

    def __fingerprint__(self) -> Description:
        return Description("inspect.harness", **self._identity, judge=self._judge)

    async def close(self) -> None:
        await threads.close_or_warn(self._child, self._judge)

    async def __call__(self, episode: Episode) -> None:
        loop = asyncio.get_running_loop()
        slot = holding(_slots(loop, self, self._slots)) if self._slots else nullcontext()
        async with slot, _QueueWatch() as queue:
            ended = await self._play(episode, queue)
        episode.state = _Outcome(_score(ended))
        if status := _LIMITS.get(ended["limit"]):
            raise LimitReached(status)

    async def _play(self, episode: Episode, queue: "_QueueWatch") -> Json:
        judge = None if self._judge is None else _JudgeCalls(self._judge, episode)
        judge_key = judge and (await route_to(judge, episode))[1]
        ended: Json | None = None
        failure: Exception = Failure("The task ended early.")
        # After a reply that was cut off, `connect` takes any error for a limit.
        with suppress(LimitReached):
            # The limits are the task's: it can score only a sample that it has ended itself.
            async with episode.connect(max_turns=sys.maxsize) as link:
                try:
                    process = self._child.running()
                    queue.tell = partial(process.ask, "queued", key=link.api_key)
                    result = await process.call(
                        "rollout",
                        row=_row(episode.task),
                        epoch=episode.rollout.sample + 1,
                        url=link.base_url,
                        keys={"policy": link.api_key, "judge": judge_key},
                    )
                except Problem as problem:
                    failure = (Failure if isinstance(problem, Outage) else Crash)(str(problem))
                    raise failure from None
                link.output = result["output"]
                if judge is not None and not self._one_judge:
                    check_graders(result["graders"])
                if found := _failure(result, judge, episode):
                    raise (failure := found)
                ended = result
                if result["limit"] in ("time", "working"):
                    # Or the call that the limit interrupted would count as lost.
                    raise LimitReached(Status.OUT_OF_TIME)
        if ended is None:
            raise failure
        return ended


class TaskReward:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __fingerprint__(self) -> Description:
        return Description("inspect.reward", part=self.__name__)

    async def __call__(self, rollout: Rollout) -> Score:
        if not isinstance(rollout.state, _Outcome):
            raise RewardFailure("An Inspect task scores only what its own solver has run.")
        if isinstance(score := rollout.state.score, Failure):
            raise score
        return score


def no_judge(others: list[str]) -> str:
    return (
        f"It calls a model other than the policy: {', '.join(others)}. Give --arg judge=MODEL, and "
        "for an endpoint --arg judge_base_url=URL and --arg judge_api_key_env=VARIABLE."
    )


def check_graders(graders: list[str]) -> None:
    if len(graders) > 1:
        raise InputError(
            f"It grades a reply with several models: {', '.join(graders)}. One judge in all their "
            "places gives other scores. To accept that, pass --arg one_judge=true."
        )


class _QueueWatch(TimeLimit):
    """Tells Inspect when the rollout is in a queue, as that must not use up the task's time."""

    def __init__(self) -> None:
        super().__init__(_NEVER_SECONDS)
        self.tell: Callable[..., object] = lambda waiting: None
        self._queues = 0

    def pause(self) -> None:
        self._count(1)

    def resume(self) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        self._queues += change
        with suppress(Outage):  # the rollout's own call reports it
            self.tell(waiting=self._queues > 0)


class _JudgeCalls(ChatModel):
    """One rollout's calls to the judge. It keeps their errors, which a task may catch."""

    def __init__(self, model: ChatModel, episode: Episode) -> None:
        self.failure: Exception | None = None
        self._model, self._episode = model, episode
        # It holds the rollout's time limits, which must know of a wait for a model.
        self._context = contextvars.copy_context()

    @property
    def native_controls(self) -> bool:
        return self._model.native_controls

    def describe(self) -> dict[str, str]:
        return self._model.describe()

    async def complete(self, request: Request) -> Completion:
        try:
            return await asyncio.create_task(self._call(request), context=self._context.copy())
        except PentagymError as error:
            self.failure = error
            raise
        except Exception as error:
            long = isinstance(error, LimitReached)
            cause = "the conversation is too long for it." if long else describe(error)
            self.failure = self.failure or Failure(f"The judge failed: {cause}")
            raise self.failure from None

    async def close(self) -> None:
        """The model is shared."""

    async def _call(self, request: Request) -> Completion:
        if not self._episode.calls_side_models and not isinstance(self._model, ScriptedModel):
            raise SideCallRefused("the judge")
        with calling_model():
            completion = await complete_with_reasoning(self._model, replace(request, original=None))
        if completion.usage is not None:
            used, name = self._episode.rollout.side_usage, self.describe()["model"]
            used[name] = used.get(name, Usage(0, 0)) + completion.usage
        return completion


def _failure(result: Json, judge: _JudgeCalls | None, episode: Episode) -> Exception | None:
    """What ends the rollout before its reward."""
    if result["changed"]:
        return InputError(
            f"The task's sample {episode.task.id!r} has changed or gone since it was listed. If "
            "the task draws its samples at random, give it a seed."
        )
    if result["others"] and judge is None:
        return InputError(f"Sample {episode.task.id!r}: {no_judge(result['others'])}")
    if judge is not None and judge.failure is not None:
        return judge.failure
    if result["outage"]:
        return Failure(result["outage"])
    if result["limit"] in ("time", "working") and not episode.rollout.turns:
        return Failure("The task's time limit ran out before the model's first reply.")
    if result["error"] and not result["scoring_failed"]:
        if result["error_is_outage"]:
            return Failure(result["error"])
        if result["reward"] is None:  # or else the task has set score_on_error
            return Crash(result["error"])
    return None


def _score(result: Json) -> Score | Failure:
    if result["scoring_failed"]:
        return (RewardFailure if result["error_is_outage"] else RewardCrash)(result["error"])
    if result["reward"] is None:
        # Inspect leaves such a sample out. If the reply is the cause, it must not escape a penalty.
        excused = result["graders"] or result["excused"]
        return (RewardFailure if excused else RewardCrash)(result["unscored"])
    return Score(result["reward"], result["parts"], result["reasons"])


def _row(task: Task) -> Json:
    if SAMPLE in task.data:
        return {"id": task.id, "digest": task.data[SAMPLE]}
    prompt = task.prompt if isinstance(task.prompt, str) else [*map(write_message, task.messages)]
    row = {"id": task.id, "prompt": prompt, "answer": task.answer, "data": dict(task.data)}
    plain: Json = jsonio.loads_exact(jsonio.dumps(row))
    return plain


@lru_cache(maxsize=64)
def _slots(loop: asyncio.AbstractEventLoop, owner: object, count: int) -> asyncio.Semaphore:
    """Rollouts wait here and not in Inspect, where their time limits would run."""
    return asyncio.Semaphore(count)
