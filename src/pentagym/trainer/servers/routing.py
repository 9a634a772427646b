"""Keep each rollout on one server and one adapter. This also runs in Ray's workers."""

from dataclasses import dataclass, replace

from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.models.servers.model import RemoteSampler
from pentagym.models.servers.server import Server
from pentagym.models.token_model import TokenModel
from pentagym.rollout.runner import Runner


@dataclass(frozen=True)
class Route:
    server: int = 0
    adapter: str | None = None
    version: int = 0


_BASE_MODEL = Route()


@dataclass(frozen=True)
class RoutedRunner(Runner):
    model: TokenModel
    servers: tuple[Server, ...]

    async def run(self, unit: list[Rollout], route: Route = _BASE_MODEL) -> list[Rollout]:
        sampler = RemoteSampler(self.servers[route.server], route.adapter, route.version)
        model = TokenModel(self.model.name, self.model.renderer, sampler)
        greedy = unit[0].phase == "eval"
        sampling = replace(self.sampling, temperature=0.0) if greedy else self.sampling
        fresh = [rollout for rollout in unit if not rollout.settled]
        await Runner(self.harness, self.reward, model, sampling, self.limits).run(unit)
        for rollout in fresh:
            # An outside agent has a time limit of its own, and may end without its reply.
            if sampler.unanswered and rollout.settled:
                rollout.status, rollout.score, rollout.crashed = Status.MODEL_FAILED, None, False
                rollout.error = f"A call was given up while {sampler.server} was not answering."
        return unit

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            for server in self.servers:
                await server.routes.close()
