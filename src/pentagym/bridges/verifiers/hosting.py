"""The process in which an exported environment runs, with verifiers in the model's place.

Packages that users have exported start this module by name and call `Service`, with their own copy
of `pipes`. So its name, the methods and their arguments and results may only be added to.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from pentagym.bridges.crashes import Crashes
from pentagym.bridges.tasks import digest_of, splits_of
from pentagym.bridges.verifiers.export import exportable
from pentagym.bridges.verifiers.outside.pipes import Json, Problem, serve
from pentagym.core import jsonio, secrets
from pentagym.core.dialects import chat
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.errors import LimitReached, ModelFailure, PentagymError, describe
from pentagym.core.rollout import Rollout
from pentagym.core.settings import Limits
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.models.endpoint import errors
from pentagym.models.endpoint.model import completion_of
from pentagym.models.protocols import Completion, Request, Sampling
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


@dataclass(frozen=True)
class Rendered:
    """verifiers' training client, which samples token ids and ignores a request's controls.

    Not an Endpoint: the calls with which that probes a server would be recorded, and trained on.
    """

    http: aiohttp.ClientSession
    url: str
    key: str

    def describe(self) -> dict[str, str]:
        return {"model": "policy"}

    async def complete(self, request: Request) -> Completion:
        return await self._post(request, NO_CONTROLS)

    async def close(self) -> None:
        """The session is shared."""

    async def _post(self, request: Request, controls: Controls) -> Completion:
        body = chat.write_request(
            "policy",
            request.messages,
            request.tools,
            max_tokens=request.sampling.max_tokens,
            temperature=request.sampling.temperature,
            controls=controls,
        )
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * random.uniform(0.5, 1.0))
            # By the count, verifiers knows a retry from a second sample, and does not fork.
            headers = {
                "Authorization": f"Bearer {self.key}",
                "x-stainless-retry-count": str(attempt),
            }
            url = self.url + chat.PATH
            async with self.http.post(url, json=body, headers=headers) as reply:
                said = await reply.read()
            if reply.status == 200:
                response = chat.read_response(jsonio.loads(said))
                return completion_of((response, None), "token_limit")
            words = errors.read_error(said)[0][:2000]
            if not _passes(reply.status, words):
                break
        raise ModelFailure(f"HTTP {reply.status}: {words}")


class Relayed(Rendered):
    """verifiers' evaluation client, which passes a request on whole."""

    async def complete_with(self, request: Request, controls: Controls) -> Completion:
        return await self._post(request, controls)


def _passes(status: int, words: str) -> bool:
    """Whether another try may work. Raises if it was the policy that ran into a limit."""
    for start, ending in _STOPS.items():
        if words.startswith(start):
            raise LimitReached(ending)
    kind = errors.classify(status, words)[0]
    if kind is errors.Kind.OVERFLOW:
        raise LimitReached(Status.OUT_OF_CONTEXT)
    return kind in (errors.Kind.PASSING, errors.Kind.BUSY)


class Service:
    def __init__(self, address: str, arguments: dict[str, str]) -> None:
        self._crashes = Crashes(Limits().max_failures)
        try:
            self._env = exportable(address, arguments)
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
        """Answered only if the environment has loaded."""

    async def run(self, task: tuple[str, str, str], url: str, key: str, renders: bool) -> Json:
        split, id_, digest = task
        if (found := self._tasks.get((split, id_, digest))) is None:
            raise Problem(f"The {split} task {id_} has changed or gone. Export it again.")
        model = (Rendered if renders else Relayed)(self._http, url, key)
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


if __name__ == "__main__":
    serve(Service)
