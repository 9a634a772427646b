"""Sample a training run's rollouts on inference servers, which are given each new adapter."""

import asyncio
import hashlib
import secrets
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from pentagym.core.errors import InputError, first_error
from pentagym.core.rollout import Rollout
from pentagym.core.settings import RunOptions
from pentagym.models.servers import server as servers
from pentagym.models.servers.model import RemoteModel
from pentagym.models.servers.server import Server
from pentagym.rollout.ray.executor import RayExecutor
from pentagym.rollout.runner import Runner
from pentagym.system.files import writing
from pentagym.system.threads import run_workers
from pentagym.trainer.backend import Backend
from pentagym.trainer.servers.adapter_sync import Adapter, AdapterSync
from pentagym.trainer.servers.logprob_check import LogprobCheck, ServableBackend
from pentagym.trainer.servers.routing import Route, RoutedRunner


@contextmanager
def open_source(
    backend: Backend,
    runner: Runner,
    found: list[Server],
    ray: bool | str,
    out: Path,
    options: RunOptions,
) -> Iterator["ServerSource"]:
    """A source that runs rollouts as `runner` does, but samples on the `found` servers."""
    if not isinstance(backend, ServableBackend):
        raise InputError("This back end cannot give its adapters to an inference server.")
    # Which replica a rollout goes to must not decide how long it may get.
    context = min(backend.context, *(server.context for server in found))
    replicas = tuple(replace(server, context=context) for server in found)
    name, stop_ids = backend.describe()["model"], backend.renderer.stop_ids
    model = RemoteModel(name, backend.tokenizer, stop_ids, replicas[0])
    routed = RoutedRunner(
        runner.harness, runner.reward, model, runner.sampling, runner.limits, replicas
    )
    if not ray:
        yield ServerSource(backend, routed, routed, out)
        return
    executor = RayExecutor(routed, None if ray is True else ray, options.concurrency)
    with closing(executor.cluster):  # also if the loop stops before it has begun to sample
        yield ServerSource(backend, routed, executor, out)


class ServerSource:
    computed = None

    def __init__(
        self,
        backend: ServableBackend,
        runner: RoutedRunner,
        executor: RoutedRunner | RayExecutor,
        out: Path,
    ) -> None:
        self.grouped, self.context = runner.grouped, runner.servers[0].context
        self._backend, self._executor = backend, executor
        self._folder = out.resolve() / ".adapters"
        check = LogprobCheck(backend, runner.sampling.temperature or 1).check
        prefix = f"pentagym-{hashlib.sha256(bytes(self._folder)).hexdigest()[:8]}-"
        # A resumed run reaches the same versions again, with other weights.
        self._stem = f"{prefix}{secrets.token_hex(3)}"
        self._replicas = [AdapterSync(s, prefix, check) for s in runner.servers]
        self._newest: Adapter
        self._in_use: Counter[Adapter] = Counter()
        # Held from the start of an update until its adapter is checked, and by any other check.
        self._lock = asyncio.Lock()

    @property
    def version(self) -> int:
        return self._newest.version

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            self._newest = await self._write()
            await self._sync(self._newest)
            with first_error():
                async with asyncio.TaskGroup() as group:
                    watcher = group.create_task(self._watch())
                    yield
                    watcher.cancel()
        finally:
            await self.close()

    async def run(self, unit: list[Rollout]) -> list[Rollout]:
        adapter, replica = self._newest, min(self._replicas, key=lambda r: r.rollouts)
        route = Route(self._replicas.index(replica), adapter.name, adapter.version)
        self._in_use[adapter] += 1
        replica.rollouts += len(unit)
        try:
            return await self._executor.run(unit, route)
        finally:
            self._in_use -= Counter([adapter])
            replica.rollouts -= len(unit)

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        async with self._lock:
            await self._backend.snapshot()
            yield
            if self._backend.version != self.version:
                adapter = await self._write()
                await self._sync(adapter)
                self._newest = adapter

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            for replica in self._replicas:
                stack.push_async_callback(replica.server.routes.close)
                stack.push_async_callback(replica.clean_up)
            await self._executor.close()

    async def _watch(self) -> None:
        """Rollouts on a restarted server wait for their adapter, which this loads again."""
        while True:
            await asyncio.sleep(servers.POLL_SECONDS)
            async with self._lock:
                await self._sync(self._newest)

    async def _sync(self, adapter: Adapter) -> None:
        others = {self._newest, *self._in_use}

        async def sync_some(replicas: Iterator[AdapterSync]) -> None:
            for replica in replicas:
                await replica.sync(adapter, others)

        await run_workers(sync_some, iter(self._replicas), len(self._replicas))
        for folder in {*self._folder.iterdir()} - {kept.folder for kept in (adapter, *others)}:
            shutil.rmtree(folder, ignore_errors=True)

    async def _write(self) -> Adapter:
        name = f"{self._stem}-v{self._backend.version}"
        with writing(self._folder):
            await self._backend.export_adapter(self._folder / name)
        return Adapter(name, self._backend.version, self._folder / name)
