"""Run the MCP SDK's server behind an aiohttp route, and convert tools and results to its types."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from mcp import types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from pentagym.core import jsonio, secrets
from pentagym.core.media import Audio, Image
from pentagym.core.messages import Part, ToolSpec, parts_in
from pentagym.system.listener import MAX_BODY_BYTES

PATH = "/mcp"


def tool_list(specs: Iterable[ToolSpec]) -> types.ListToolsResult:
    return types.ListToolsResult(
        tools=[
            types.Tool(name=spec.name, description=spec.description, input_schema=spec.parameters)
            for spec in specs
        ]
    )


def arguments_of(call: types.CallToolRequestParams) -> str:
    return jsonio.dumps(call.arguments or {}).decode()


def tool_result(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=content(text), is_error=text.startswith("Error: "))


def content(*texts: str) -> list[types.ContentBlock]:
    return [_block(part) for text in texts for part in parts_in(text)]


def _block(part: Part) -> types.ContentBlock:
    if isinstance(part, str):
        # The SDK cannot send a lone surrogate, so that goes as its escape.
        text = secrets.redact(part.encode(errors="backslashreplace")).decode()
        return types.TextContent(text=text)
    if part.url:
        return types.ResourceLink(uri=secrets.redact_text(part.url), name=part.kind)
    part = part.portable()
    if isinstance(part, Image):
        return types.ImageContent(data=part.base64(), mime_type=part.media_type)
    if isinstance(part, Audio):
        return types.AudioContent(data=part.base64(), mime_type=part.media_type)
    uri = f"urn:sha256:{part.sha256}"
    file = types.BlobResourceContents(uri=uri, mime_type=part.media_type, blob=part.base64())
    return types.EmbeddedResource(resource=file)


class Responder:
    """Each answer is one JSON body. Nothing is pushed to clients, so there are no streams."""

    def __init__(self, manager: StreamableHTTPSessionManager) -> None:
        self._manager = manager

    async def respond(self, request: web.Request, owner: object = None) -> web.Response:
        """The SDK's handlers find `owner` in `context.request.state.owner`."""
        if request.method != "POST":
            return web.Response(status=405, headers={"Allow": "POST"})
        incoming: asyncio.Queue[Any] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": await request.read()})
        sent: list[Any] = []

        async def send(message: Any) -> None:
            sent.append(message)

        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": b"",
            "headers": [(name.lower(), value) for name, value in request.raw_headers],
            "state": {"owner": owner},
        }
        await self._manager.handle_request(scope, incoming.get, send)
        return web.Response(
            status=sent[0]["status"],
            headers=[(name.decode(), value.decode()) for name, value in sent[0]["headers"]],
            body=b"".join(message.get("body", b"") for message in sent[1:]),
        )


@asynccontextmanager
async def responding(server: Server[Any]) -> AsyncIterator[Responder]:
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=MAX_BODY_BYTES
    )
    ready, stop = asyncio.Event(), asyncio.Event()

    async def run() -> None:
        async with manager.run():
            ready.set()
            await stop.wait()

    # In a task of its own, as the SDK would wrap the caller's exceptions in groups.
    running = asyncio.create_task(run())
    try:
        await ready.wait()
        yield Responder(manager)
    finally:
        stop.set()
        await asyncio.shield(running)
