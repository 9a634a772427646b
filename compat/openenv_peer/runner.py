"""OpenEnv's own clients and rollout loop. Run by its Python: jobs in, rewards out, as JSON."""

import asyncio
import json
import sys
import time
from types import SimpleNamespace

import policies
from openenv.core.env_server.mcp_types import CallToolAction, Tool
from openenv.core.generic_client import GenericEnvClient
from openenv.core.harness import (
    MCPHarnessAdapter,
    ModelStepResult,
    StepEnvSessionAdapter,
    build_harness_rollout_func,
)
from openenv.core.llm_client import LLMResponse, ToolCall
from openenv.core.mcp_client import MCPToolClient

TOOLS = ["act", "submit", "add", "pentagym_reply"]  # its loop only looks at their names


def opening(result, task):
    seen = result.observation
    if "messages" in seen:
        return seen["messages"]
    shown = seen["metadata"].get("prompt") or seen["metadata"].get("instruction")
    return [{"role": "user", "content": task.get("prompt") or str(shown)}]


def action(name, arguments):
    if name == "act":
        return arguments
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def rollouts(url, policy, tasks, headers=None):
    def create(task):
        time.sleep(0.3)  # its runner does not wait for the last session's place to be freed
        return StepEnvSessionAdapter(
            GenericEnvClient(base_url=url, headers=headers),
            task=task,
            reset_kwargs=task["reset"],
            tool_specs=[Tool(name=name, description="", input_schema={}) for name in TOOLS],
            action_builder=action,
            initial_messages_builder=opening,
        )

    def model(messages, tools, sampling):
        turn = sum(message["role"] == "assistant" for message in messages)
        calls = getattr(policies, policy)(messages[0]["content"], turn)
        return ModelStepResult(LLMResponse("", [ToolCall("id", *call) for call in calls]))

    run = build_harness_rollout_func(
        session_factory=SimpleNamespace(create=create),
        harness_adapter=MCPHarnessAdapter(),
        model_step_builder=lambda trainer, session: model,
    )
    return run(tasks, None)["env_reward"]


async def tool_client(url, index, headers):
    async with MCPToolClient(base_url=url, headers=headers) as client:
        names = [tool.name for tool in await client.list_tools()]
        prompt = (await client.reset(index=index)).observation.messages[0]["content"]
        [(name, arguments)] = policies.adder(prompt, 0)
        total = await client.call_tool(name, **arguments)
        [(name, arguments)] = policies.adder(prompt, 1)
        last = await client.step(CallToolAction(tool_name=name, arguments=arguments))
        return {"tools": names, "total": total, "reward": last.reward, "done": last.done}


async def at_once(url, count, headers):
    return await asyncio.gather(*(tool_client(url, index, headers) for index in range(count)))


if __name__ == "__main__":
    jobs = json.loads(sys.argv[1])
    done = {
        name: rollouts(**job) if "policy" in job else asyncio.run(at_once(**job))
        for name, job in jobs.items()
    }
    print(json.dumps(done))
