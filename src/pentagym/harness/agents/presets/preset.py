"""What a ready-made agent has to say about itself."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pentagym.sandbox import Sandbox, hosting
from pentagym.sandbox.launch import MB
from pentagym.system import threads
from pentagym.system.clock import holding, queued

Variables = Mapping[str, str]


@dataclass(frozen=True)
class Preset(ABC):
    name: str
    version: str
    memory_mb: int
    """What it takes for itself, at the most."""
    processes: int
    reserve_mb: int = 0
    """What it allocates and never touches."""
    tool_prefix: str = ""
    """What it puts before the names of our MCP server's tools, if it can use them."""

    @property
    def takes_tools(self) -> bool:
        return bool(self.tool_prefix)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Wait for room on this machine: a run's usual concurrency would fill its memory."""
        places = _places(asyncio.get_running_loop(), self.memory_mb)
        async with holding(places):
            yield

    async def furnish(self, sandbox: Sandbox) -> str | None:
        """Put it in a sandbox that has yet to start. Returns its folder in there."""
        hosting.make_room(sandbox, self.memory_mb, self.processes, self.reserve_mb)
        with queued():
            folder = await threads.call(self.install, (await sandbox._backend()).kind)
        return None if folder is None else await hosting.share(sandbox, folder)

    @abstractmethod
    def install(self, backend: str) -> Path | None:
        """Its folder on the host, or None if this kind of sandbox must bring its own. Blocks."""

    @abstractmethod
    async def launch(
        self, sandbox: Sandbox, folder: str | None, given: Variables
    ) -> tuple[list[str], Variables]:
        """Its command and further variables, from those that any `Command` is given."""


@lru_cache(maxsize=8)
def _places(loop: asyncio.AbstractEventLoop, memory_mb: int) -> asyncio.Semaphore:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return asyncio.Semaphore(max(1, memory // 2 // (memory_mb * MB)))
