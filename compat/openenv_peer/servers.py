"""Three OpenEnv servers under one port. Run by OpenEnv's Python, in the folder of the scaffolds."""

import asyncio
import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Observation, State


class Counter(MCPEnvironment):
    """Pays at every step, also after the end, as OpenEnv lets a server do."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("counter")

        @tools.tool
        def add(amount: int) -> int:
            """Raise the counter."""
            self.value += amount
            return self.value

        @tools.tool
        async def stall() -> str:
            """Outlast the server's own time limit."""
            await asyncio.sleep(60)

        super().__init__(tools)
        self.value = self.goal = 0

    def reset(self, seed=None, **_):
        self.value, self.goal = 0, 10 + seed % 10
        return Observation(metadata={"instruction": f"Count to {self.goal}."})

    async def step_async(self, action, **_):
        limit = 0.2 if getattr(action, "tool_name", "") == "stall" else None
        observation = await super().step_async(action, timeout_s=limit)
        observation.done = self.value >= self.goal
        observation.reward = 1 - abs(self.goal - self.value) / self.goal
        return observation

    def _step_impl(self, action, **_):
        raise TypeError("Only tools can be called.")

    @property
    def state(self):
        return State()


def main():
    sys.path.insert(0, ".")
    from echo.server.app import app as echo
    from quiz.server.app import app as quiz

    counter = create_app(Counter, CallToolAction, CallToolObservation, max_concurrent_envs=2)
    root = FastAPI()
    for name, app in {"echo": echo, "quiz": quiz, "counter": counter}.items():
        root.mount(f"/{name}", app)
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(root, log_level="critical", ws_ping_interval=0.5, ws_ping_timeout=4)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
