"""A server on the SDK, with a tool for each thing that a client must cope with."""

import asyncio
import os
import subprocess
import sys

from mcp import MCPError, stdio_server, types
from mcp.server import Server

NAMES = ["count", "pids", "echo", "refuse", "object", "media", "data", "files.read", "die", "hang"]


def make_server():
    counts = []

    async def list_tools(context, params):
        start = int(params.cursor or 0)
        page = NAMES[start : start + 3]
        return types.ListToolsResult(
            tools=[
                types.Tool(name=n, description=n, input_schema={"type": "object"}) for n in page
            ],
            next_cursor=str(start + 3) if start + 3 < len(NAMES) else None,
        )

    async def call_tool(context, call):
        match call.name:
            case "count":
                counts.append(1)
                return said(len(counts))
            case "pids":
                child = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL)
                return said(f"{os.getpid()} {child.pid}")
            case "echo":
                headers = context.request.headers if context.request else os.environ
                return said(headers.get(call.arguments["name"]))
            case "refuse":
                return said("No such order.", is_error=True)
            case "object":
                raise MCPError(types.INVALID_PARAMS, "order must be a number")
            case "media":
                return types.CallToolResult(content=MEDIA)
            case "data":
                return types.CallToolResult(content=[], structured_content={"rows": 2})
            case "die":
                print("Out of memory", file=sys.stderr, flush=True)
                os._exit(1)
            case "hang":
                await asyncio.sleep(60)
        return said(f"{call.name} {call.arguments}")

    return Server("example", on_list_tools=list_tools, on_call_tool=call_tool)


def said(value, **more):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **more)


GIF = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="
MEDIA = [
    types.TextContent(text="Here:"),
    types.ImageContent(data=GIF, mime_type="image/gif"),
    types.ImageContent(data="AAAA", mime_type="image/png"),
    types.ResourceLink(uri="file:///a", name="a"),
    types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///b", text="Bee")),
    types.EmbeddedResource(resource=types.BlobResourceContents(uri="file:///c", blob="AAAA")),
]


async def main():
    server = make_server()
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
