"""A server's actions as tools: those in its MCP list, or else one made from its action schema."""

import re
from dataclasses import dataclass
from typing import Any

from pentagym.bridges.openenv.connection import Connection
from pentagym.core.messages import ToolSpec

TOOL = "act"  # OpenEnv reserves the name step

_OF_MCP_ACTIONS = {"type", "tool_name", "arguments", "metadata"}


@dataclass(frozen=True)
class Action:
    spec: ToolSpec
    mcp_name: str | None = None

    def payload(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """An MCP tool is called by a step too, as a JSON-RPC call carries no reward."""
        if self.mcp_name is None:
            return arguments
        return {"type": "call_tool", "tool_name": self.mcp_name, "arguments": arguments}


async def actions_of(connection: Connection, schema: dict[str, Any]) -> dict[str, Action]:
    """Ask after the reset: a task can bring tools of its own."""
    fields = set(schema.get("properties", ()))
    if "tool_name" in fields or fields <= _OF_MCP_ACTIONS:
        answer = await connection.rpc("tools/list")
        match answer.data:
            case {"result": {"tools": list(tools)}} if tools:
                return _listed(connection, tools)
        if "tool_name" in fields and fields <= _OF_MCP_ACTIONS:
            # An environment that answers MCP's actions by hand has no JSON-RPC. This is a step.
            match (await connection.ask("step", {"type": "list_tools"})).data:
                case {"observation": {"tools": list(tools)}} if tools:
                    return _listed(connection, tools)
            raise connection.failure("lists no tools:", answer.data.get("error") or answer.data)
    return {TOOL: Action(_from_schema(schema))}


def _listed(connection: Connection, tools: list[Any]) -> dict[str, Action]:
    actions: dict[str, Action] = {}
    for tool in tools:
        match tool:
            case {"name": str(name), "inputSchema": dict(schema)} | {
                "name": str(name),
                "input_schema": dict(schema),
            }:
                # Model APIs refuse the dots and long names that MCP allows.
                short = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
                if short in actions:
                    raise connection.failure("lists two tools named", short)
                spec = ToolSpec(short, str(tool.get("description") or ""), _as_object(schema))
                actions[short] = Action(spec, name)
            case _:
                raise connection.failure("lists a tool without a name or a schema:", tool)
    return actions


def _from_schema(schema: dict[str, Any]) -> ToolSpec:
    """Every action has a `metadata` field, which is for the caller and not for the policy."""
    parameters = {k: v for k, v in _as_object(schema).items() if k not in ("title", "description")}
    parameters["properties"] = {
        name: field for name, field in parameters["properties"].items() if name != "metadata"
    }
    description = str(schema.get("description") or "Take an action in the environment.")
    return ToolSpec(TOOL, description, parameters)


def _as_object(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {}} | schema
