"""A Pentagym environment as a verifiers task set. `pentagym export` wrote this package.

The environment's own harness and reward run in the Python that exported it, and each of their
model calls goes through verifiers, which records it.
"""

import asyncio
import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal

import verifiers.v1 as vf  # type: ignore[import-not-found]

from .pipes import Child  # type: ignore[import-not-found]

__all__ = ["PentagymEnv", "PentagymHarness", "PentagymTaskset"]

_HERE = Path(__file__).parent
_EXPORT = json.loads((_HERE / "export.json").read_text("utf-8"))


@cache
def _child() -> Child:
    python = os.environ.get("PENTAGYM_PYTHON") or _EXPORT["python"]
    if not os.access(python, os.X_OK):
        raise RuntimeError(f"There is no {python}. Set PENTAGYM_PYTHON to a Python with Pentagym.")
    command = [python, "-P", "-m", "pentagym.bridges.verifiers.hosting"]
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    folder = os.environ.get("PENTAGYM_FOLDER") or _EXPORT["folder"]
    if not Path(folder).is_dir():
        raise RuntimeError(f"There is no {folder}. Set PENTAGYM_FOLDER to the environment's.")
    return Child(command, {"PATH": path}, folder, _EXPORT["environment"])


class PentagymData(vf.TaskData):  # type: ignore[misc]
    id: str
    split: str
    digest: str
    """The digest of the whole task. Its answer and other fields stay in the environment."""


class PentagymTask(vf.Task[PentagymData]):  # type: ignore[misc]
    @vf.reward(weight=1.0)  # type: ignore[untyped-decorator]
    async def reward(self, trace: Any) -> float:
        # verifiers scores a rollout that it has stopped, even if the harness failed.
        result = trace.info.get("pentagym") or {"error": "Pentagym's harness did not finish."}
        if result["error"]:
            raise RuntimeError(result["error"])
        trace.record_metrics(result["parts"])
        return float(result["reward"])


class PentagymTasksetConfig(vf.TasksetConfig):  # type: ignore[misc]
    split: Literal["train", "eval"] = "eval" if _EXPORT["held_out"] else "train"
    part: str | None = None
    """One environment of a mixture."""


class PentagymTaskset(vf.Taskset[PentagymTask, PentagymTasksetConfig]):  # type: ignore[misc]
    def load(self) -> Iterator[PentagymTask]:
        split, part, found = self.config.split, self.config.part, False
        if self.config.system_prompt is not None:
            raise ValueError("The system prompt belongs to the environment's harness.")
        with (_HERE / "tasks.jsonl").open(encoding="utf-8") as lines:
            for idx, row in enumerate(map(json.loads, lines)):
                if part in (row.pop("part"), None) and row["split"] == split:
                    found = True
                    yield PentagymTask(PentagymData(idx=idx, **row), self.config.task)
        if not found:
            raise ValueError(f"There are no {split} tasks{f' of {part}' if part else ''}.")


class PentagymHarness(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    # What the model writes runs in Pentagym's sandbox, not in verifiers' runtime.
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: PentagymData,
    ) -> Any:
        process = _child().running()
        result = trace.info["pentagym"] = await process.call(
            "run",
            task=[data.split, data.id, data.digest],
            url=endpoint,
            key=secret,
            renders=ctx.client.type == "train",
        )
        return vf.ProgramResult(1 if result["error"] else 0, "", result["error"] or "")


class PentagymEnvConfig(vf.SingleAgentEnvConfig):  # type: ignore[misc]
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig(type="subprocess"))


class PentagymEnv(vf.Env[PentagymEnvConfig]):  # type: ignore[misc]
    async def start(self) -> None:
        if not isinstance(vf.load_harness(self.config.agent_harnesses()["agent"]), PentagymHarness):
            raise ValueError("The reward needs the environment's own harness: set no harness id.")
        if self.config.agent.runtime.type != "subprocess":
            raise ValueError("The environment has its own sandbox: set no runtime type.")
        await _child().running().call("ready")

    async def run(self, task: PentagymTask, agents: Any) -> None:
        await agents.agent.run(task)

    async def stop(self) -> None:
        await asyncio.to_thread(_child().close)
