"""Keep an inference server loaded with the adapters that rollouts use, through its restarts."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pentagym.core.errors import RunError
from pentagym.models.endpoint.errors import CallError
from pentagym.models.servers import server as servers
from pentagym.models.servers.server import Server
from pentagym.system.progress import say

# An error while the server still lists its models may mean that it is dying, or may be permanent.
_ERRORS_WHILE_UP = 4
_CLEAN_UP_SECONDS = 5.0


@dataclass(frozen=True)
class Adapter:
    name: str
    """Never used again for other weights, so that no cache of the server's can be out of date."""
    version: int
    folder: Path


class AdapterSync:
    def __init__(
        self, server: Server, prefix: str, check: Callable[[Server, Adapter], Awaitable[None]]
    ) -> None:
        """Adapters whose names begin with `prefix` are this run's, from any invocation."""
        self.server = server
        self.rollouts = 0
        """How many rollouts are running on this server."""
        self._prefix, self._check = prefix, check
        self._checked: Adapter | None = None
        self._failure = ""

    async def sync(self, newest: Adapter, others: Collection[Adapter]) -> None:
        """Return once the server holds just these, and has passed the check on the newest."""
        down_since, errors = None, 0
        while True:
            try:
                names = await self.server.names()
            except CallError as error:
                down_since, errors = self._note_outage(down_since, error), 0
            else:
                try:
                    await self._reconcile(names, newest, others)
                    break
                except CallError as error:
                    if (errors := errors + 1) == _ERRORS_WHILE_UP:
                        raise RunError(f"{self.server} {self._failure} {error}") from None
            await asyncio.sleep(servers.POLL_SECONDS)
        if down_since is not None:
            say(f"{self.server} is back after {time.monotonic() - down_since:.0f} s.")

    async def clean_up(self) -> None:
        """Unload this run's adapters. The next invocation unloads any that are left behind."""
        with suppress(CallError, TimeoutError):
            async with asyncio.timeout(_CLEAN_UP_SECONDS):
                await self._unload(await self.server.names())

    async def _reconcile(
        self, names: set[str], newest: Adapter, others: Collection[Adapter]
    ) -> None:
        wanted = {adapter.name: adapter for adapter in (*others, newest)}
        if self._checked == newest and newest.name not in names:
            say(f"{self.server} has lost its adapter, as in a restart. Loading it again.")
            self._checked = None
        self._failure = "does not unload an adapter:"
        await self._unload(names - wanted.keys())
        self._failure = (
            f"does not load the adapter. It must see {newest.folder.parent} at that same path, and "
            f"be started with {self.server.kind.adapter_advice}. It says:"
        )
        for name, adapter in wanted.items():
            if name not in names:
                await self.server.load(name, adapter.folder)
        if self._checked != newest:
            self._failure = "does not answer the check of its tokenizer and logprobs:"
            await self._check(self.server, newest)
            self._checked = newest

    async def _unload(self, names: set[str]) -> None:
        for name in names:
            if name.startswith(self._prefix):
                await self.server.unload(name)

    def _note_outage(self, since: float | None, error: CallError) -> float:
        timeout = self.server.routes.timeout
        if since is None:
            say(f"{self.server} is down: {error}. Waiting for it, for up to {timeout:g} s.")
            return time.monotonic()
        if time.monotonic() - since >= timeout:
            raise self.server.lost(error)
        return since
