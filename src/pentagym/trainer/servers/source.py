"""Sample a training run's rollouts on inference servers, which are given each new adapter."""

import asyncio
import hashlib
import secrets
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TypeVar

from pentagym.core.errors import first_error
from pentagym.core.rollout import Rollout
from pentagym.models.local.policy import Policy, on_torch_thread
from pentagym.models.servers import server as servers
from pentagym.rollout.ray.executor import RayExecutor
from pentagym.system.files import writing
from pentagym.system.threads import run_workers
from pentagym.trainer.servers.adapter_sync import Adapter, Supply
from pentagym.trainer.servers.logprob_check import Agreement
from pentagym.trainer.servers.routing import Route, RoutedRunner

T = TypeVar("T")


class Served:
    computed = None

    def __init__(
        self, policy: Policy, runner: RoutedRunner, executor: RoutedRunner | RayExecutor, out: Path
    ) -> None:
        self.grouped, self.context = runner.grouped, runner.servers[0].context
        self._policy, self._executor = policy, executor
        self._folder = out.resolve() / ".adapters"
        self._agreement = Agreement(policy, runner.model.renderer, runner.sampling.temperature or 1)
        prefix = f"pentagym-{hashlib.sha256(bytes(self._folder)).hexdigest()[:8]}-"
        # A resumed run reaches the same versions again, with other weights.
        self._stem = f"{prefix}{secrets.token_hex(3)}"
        self._replicas = [Supply(s, prefix, self._agreement.check) for s in runner.servers]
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
            self._newest = await on_torch_thread(self._write)
            await self._supply(self._newest)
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

    async def change(self, update: Callable[[], T]) -> T:
        async with self._lock:
            await on_torch_thread(self._agreement.remember_weights)
            result = await on_torch_thread(update)
            if self._policy.version != self.version:
                adapter = await on_torch_thread(self._write)
                await self._supply(adapter)
                self._newest = adapter
        return result

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            for replica in self._replicas:
                stack.push_async_callback(replica.server.routes.close)
                stack.push_async_callback(replica.tidy)
            await self._executor.close()

    async def _watch(self) -> None:
        """Rollouts on a restarted server wait for their adapter, and this is what brings it."""
        while True:
            await asyncio.sleep(servers.POLL_SECONDS)
            async with self._lock:
                await self._supply(self._newest)

    async def _supply(self, adapter: Adapter) -> None:
        others = {self._newest, *self._in_use}

        async def supply_some(replicas: Iterator[Supply]) -> None:
            for replica in replicas:
                await replica.supply(adapter, others)

        await run_workers(supply_some, iter(self._replicas), len(self._replicas))
        for folder in {*self._folder.iterdir()} - {kept.folder for kept in (adapter, *others)}:
            shutil.rmtree(folder, ignore_errors=True)

    def _write(self) -> Adapter:
        name = f"{self._stem}-v{self._policy.version}"
        with writing(self._folder):
            # Left to decide about embeddings, peft would ask the Hugging Face Hub every time.
            self._policy.model.save_pretrained(self._folder / name, save_embedding_layers=False)
        return Adapter(name, self._policy.version, self._folder / name)
