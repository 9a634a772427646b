"""add3 for the current verifiers, with a harness that runs in its process.

The stock harnesses start a Python process per rollout and call tools over MCP, which would
measure process start-up. This is the quickest route that the framework allows.
"""

import json
from typing import Any

import aiohttp
import verifiers.v1 as vf
from add3 import MAX_TURNS, TOOLS, add, grade, read_tasks

__all__ = ["Add3Harness", "Add3Taskset"]


class Add3Data(vf.TaskData):
    answer: str


class Add3Task(vf.Task[Add3Data]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return grade(trace.last_reply, self.data.answer)


class Add3Taskset(vf.Taskset[Add3Task, vf.TasksetConfig]):
    def load(self) -> list[Add3Task]:
        rows = (Add3Data(prompt=task["prompt"], answer=task["answer"]) for task in read_tasks())
        return [Add3Task(row, self.config.task) for row in rows]


class Add3Harness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    # One for all rollouts, so that connections are reused. It lasts as long as the process.
    _http: aiohttp.ClientSession | None = None

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        messages: list[dict[str, Any]] = [{"role": "user", "content": data.prompt}]
        for _ in range(MAX_TURNS):
            reply = await self._ask(endpoint, secret, ctx.model, messages)
            if not reply.get("tool_calls"):
                break
            messages += [reply, *map(_tool_result, reply["tool_calls"])]
        return vf.ProgramResult(0, "", "")

    async def _ask(
        self, endpoint: str, secret: str, model: str, messages: list[dict[str, Any]]
    ) -> dict[str, Any]:
        if self._http is None:
            self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with self._http.post(
            f"{endpoint}/chat/completions",
            json={"model": model, "messages": messages, "tools": TOOLS},
            headers={"Authorization": f"Bearer {secret}"},
            raise_for_status=True,
        ) as response:
            return (await response.json())["choices"][0]["message"]


def _tool_result(call: dict[str, Any]) -> dict[str, Any]:
    result = add(**json.loads(call["function"]["arguments"]))
    return {"role": "tool", "tool_call_id": call["id"], "content": str(result)}
