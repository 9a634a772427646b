"""Make the two sides of a training run: what learns, and what samples. This imports torch."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from pentagym.environment.environment import Environment
from pentagym.models.local.model import LocalModel
from pentagym.models.local.policy import TORCH_THREAD, load_policy
from pentagym.models.open import local_name
from pentagym.models.protocols import Sampling
from pentagym.models.servers.model import RemoteModel
from pentagym.models.servers.server import Server
from pentagym.rollout.ray.executor import RayExecutor
from pentagym.rollout.runner import Runner
from pentagym.runs.folder import RunFolder
from pentagym.system.progress import waiting
from pentagym.trainer.algorithms import Algorithm
from pentagym.trainer.local.learner import Learner
from pentagym.trainer.sampling import InProcess, RolloutSource
from pentagym.trainer.servers.routing import RoutedRunner
from pentagym.trainer.servers.source import Served
from pentagym.trainer.settings import RunOptions, Settings


def make_learner(
    local: LocalModel, settings: Settings, algorithm: Algorithm, teacher: str | Path | None
) -> Learner:
    def make() -> Learner:
        loaded = None if teacher is None else load_policy(local_name(teacher))
        return Learner(local.policy, settings.lr, algorithm=algorithm, teacher=loaded)

    with nullcontext() if teacher is None else waiting(f"Loading {teacher}"):
        return TORCH_THREAD.submit(make).result()


@contextmanager
def make_source(
    env: Environment,
    local: LocalModel,
    servers: list[Server],
    ray: bool | str,
    folder: RunFolder,
    settings: Settings,
    sitting: RunOptions,
) -> Iterator[RolloutSource]:
    sampling, policy = (
        Sampling(settings.max_tokens, settings.temperature, settings.seed),
        local.policy,
    )
    if not servers:
        yield InProcess(local, Runner(env.harness, env.reward, local, sampling, sitting.limits))
        return
    # Which replica a rollout goes to must not decide how long it may get.
    context = min(policy.context, *(server.context for server in servers))
    replicas = tuple(replace(server, context=context) for server in servers)
    model = RemoteModel(local.name, policy.tokenizer, local.renderer.stop_ids, replicas[0])
    runner = RoutedRunner(env.harness, env.reward, model, sampling, sitting.limits, replicas)
    if not ray:
        yield Served(policy, runner, runner, folder.path)
        return
    executor = RayExecutor(runner, None if ray is True else ray, sitting.concurrency)
    with closing(executor.cluster):  # also if the loop stops before it has begun to sample
        yield Served(policy, runner, executor, folder.path)
