"""`Preset`: how to install and launch another project's agent."""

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
    """The most memory that the agent itself uses."""
    processes: int
    reserve_mb: int = 0
    """Memory that the agent allocates and never touches."""
    tool_prefix: str = ""
    """The agent's prefix for our MCP server's tool names. Empty if it cannot use them."""

    @property
    def takes_tools(self) -> bool:
        return bool(self.tool_prefix)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold one of a few slots: a run's usual concurrency would fill the machine's memory."""
        async with holding(_slots(asyncio.get_running_loop(), self.memory_mb)):
            yield

    async def prepare(self, sandbox: Sandbox) -> str | None:
        """Install the agent and mount it in a sandbox that has not started. Returns its folder."""
        hosting.make_room(sandbox, self.memory_mb, self.processes, self.reserve_mb)
        with queued():
            folder = await threads.call(self.install, await sandbox.backend_kind())
        return None if folder is None else await hosting.share(sandbox, folder)

    @abstractmethod
    def install(self, backend: str) -> Path | None:
        """The agent's folder on the host, or None if the sandbox's image must have it. Blocks."""

    @abstractmethod
    async def launch(
        self, sandbox: Sandbox, folder: str | None, given: Variables
    ) -> tuple[list[str], Variables]:
        """The agent's command and extra variables. `given` holds those that any `Command` gets."""


@lru_cache(maxsize=8)
def _slots(loop: asyncio.AbstractEventLoop, memory_mb: int) -> asyncio.Semaphore:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return asyncio.Semaphore(max(1, memory // 2 // (memory_mb * MB)))
