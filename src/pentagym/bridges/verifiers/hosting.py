"""The process in which an exported environment runs. Its model calls go to verifiers.

Packages that users have exported start this module by name and call `Service`, with their own copy
of `pipes`. So its name, the methods and their arguments and results may only be added to.
"""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import aiohttp

from pentagym.bridges.crashes import Crashes
from pentagym.bridges.pipes import Json, Problem, serve
from pentagym.bridges.tasks import digest_of, splits_of
from pentagym.bridges.verifiers.export import load_exportable
from pentagym.core import jsonio, secrets
from pentagym.core.dialects import chat
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.errors import LimitReached, ModelFailure, PentagymError, describe
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.models.controls import emulate_controls
from pentagym.models.endpoint import errors
from pentagym.models.endpoint.model import completion_of
from pentagym.models.endpoint.retry import fixed_waits, retry
from pentagym.models.protocols import ChatModel, Completion, Request, Sampling
from pentagym.rollout.collect import run_on_copies
from pentagym.rollout.runner import Runner
from pentagym.system import threads

_ATTEMPTS = 3
_STOPS = {
    "rollout stopped: max_turns": Status.OUT_OF_TURNS,
    "rollout stopped: max_input_tokens": Status.OUT_OF_CONTEXT,
    "rollout stopped: context_length": Status.OUT_OF_CONTEXT,
    "rollout stopped": Status.OUT_OF_TOKENS,
}


class Service:
    def __init__(self, address: str, arguments: dict[str, str]) -> None:
        self._crashes = Crashes(Limits().max_failures)
        try:
            self._env = load_exportable(address, arguments)
            splits = splits_of(self._env).items()
            self._tasks: dict[tuple[str, str, str], Task] = {
                (split, t.id, digest_of(t)): t for split, tasks in splits for t in tasks
            }
        except PentagymError as error:
            raise Problem(secrets.redact_text(str(error))) from None

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        # Connections are not kept: verifiers starts and stops its servers with the load.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        async with self._http:
            yield
            await threads.close_or_warn(self._env.harness, self._env.reward)

    async def ready(self) -> None:
        """The call returns only if the environment has loaded."""

    async def run(self, task: tuple[str, str, str], url: str, key: str, renders: bool) -> Json:
        split, id_, digest = task
        if (found := self._tasks.get((split, id_, digest))) is None:
            raise Problem(f"The {split} task {id_} has changed or gone. Export it again.")
        model = _Policy(self._http, url, key, renders)
        sampling = Sampling(self._env.max_tokens, seed=random.getrandbits(62))
        runner = Runner(self._env.harness, self._env.reward, model, sampling, Limits())
        try:
            (rollout,) = await run_on_copies(runner, [Rollout(found)])
            self._crashes.note(rollout)
            cause = f"{rollout.status.value}: {rollout.error}"
            self._crashes.check(cause if rollout.crashed else "`pentagym eval` shows their causes.")
        except PentagymError as error:
            raise Problem(secrets.redact_text(describe(error))) from None
        return {
            "status": rollout.status.value,
            "reward": self._crashes.reward(rollout),
            "parts": rollout.score.parts if rollout.score else {},
            "error": "" if rollout.settled else secrets.redact_text(cause),
        }


@dataclass(frozen=True)
class _Policy(ChatModel):
    """The model behind verifiers' client.

    It is not an Endpoint, whose calls to probe a server would be recorded and trained on.
    """

    http: aiohttp.ClientSession
    url: str
    key: str
    renders: bool
    """True for the training client, which samples token ids and ignores a request's controls."""

    @property
    def native_controls(self) -> bool:
        return not self.renders

    def describe(self) -> dict[str, str]:
        return {"model": "policy"}

    async def complete(self, request: Request) -> Completion:
        if self.native_controls:
            return await self._call(request, request.controls)
        # Whether the training client's renderer would keep an image cannot be seen from here.
        return await emulate_controls(request, partial(self._call, controls=NO_CONTROLS))

    async def close(self) -> None:
        """The session is shared."""

    async def _call(self, request: Request, controls: Controls) -> Completion:
        body = chat.write_request(
            "policy",
            request.messages,
            request.tools,
            max_tokens=request.sampling.max_tokens,
            temperature=request.sampling.temperature,
            controls=controls,
        )
        waits = (number * random.uniform(0.5, 1.0) for number in range(1, _ATTEMPTS))
        try:
            return await retry(partial(self._post, body), fixed_waits(waits))
        except errors.CallError as error:
            raise ModelFailure(str(error)) from None

    async def _post(self, body: Json, attempt: int) -> Completion:
        # The count tells verifiers that this is a retry, so it does not record a second branch.
        headers = {"Authorization": f"Bearer {self.key}", "x-stainless-retry-count": str(attempt)}
        async with self.http.post(self.url + chat.PATH, json=body, headers=headers) as reply:
            content = await reply.read()
        if reply.status != 200:
            raise _error(reply.status, errors.read_error(content)[0][:2000])
        return completion_of((chat.read_response(jsonio.loads(content)), None), "token_limit")


def _error(status: int, text: str) -> LimitReached | errors.CallError:
    """verifiers also reports the policy's limits as HTTP errors."""
    for start, limit in _STOPS.items():
        if text.startswith(start):
            return LimitReached(limit)
    kind = errors.classify(status, text)[0]
    if kind is errors.Kind.OVERFLOW:
        return LimitReached(Status.OUT_OF_CONTEXT)
    return errors.CallError(kind, f"HTTP {status}: {text}")


if __name__ == "__main__":
    serve(Service)
