"""One connection to an MCP server through the SDK: its tools, calls to them, and its failures."""

import asyncio
import logging
import os
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from pentagym.core import jsonio, secrets
from pentagym.core.errors import Crash, Failure, describe
from pentagym.core.media import any_media
from pentagym.core.messages import Part, ToolSpec, join_texts, parts_in
from pentagym.harness.mcp.target import Program, Remote
from pentagym.harness.tools import parse_arguments, safe_name, wrong_arguments
from pentagym.system import threads

_MAX_PAGES = 1000
_KEPT_BYTES = 8000
_SHOWN_CHARACTERS = 600
_STDERR_WAIT_SECONDS = 1.0
# The SDK does not tell the process's id, and leaves its children running if it exits by itself.
_PRINT_PID = ["/bin/sh", "-c", 'echo $$ >&2; exec "$@"', "sh"] if os.name == "posix" else []


class Transport(Protocol):
    """How a server is reached."""

    name: str
    can_be_ended: bool
    """Whether the model's own actions can end the server."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        """The SDK's pair of streams."""

    def ready(self) -> None:
        """Called once the server has answered."""
        return

    def kill(self) -> None:
        """End its process, if that is ours."""
        return

    def explain(self, cause: str) -> str:
        return cause


class Connection:
    """Runs in its own task, as the SDK's contexts must be exited by the task that entered them."""

    def __init__(self, target: Remote | Program | Transport, start_seconds: float) -> None:
        self.name = target.name
        self.broken = False
        if isinstance(target, Remote | Program):
            target = _Http(target) if isinstance(target, Remote) else _Stdio(target)
        self._transport: Transport = target
        self._scope = anyio.CancelScope()
        self._started_or_failed = asyncio.Event()
        self._client: Client | None = None
        self._tools: dict[str, _ServerTool] = {}
        self._cause = "the connection was closed"
        self._calls = 0
        self._maybe_others = False
        # A shared one outlives the rollout that began it, so it takes none of that one's context.
        self._task = asyncio.create_task(self._run(start_seconds), context=Context())

    async def tools(self) -> dict[str, "_ServerTool"]:
        """The server's tools, by the names that it gives them."""
        await self._started_or_failed.wait()
        if self._client is None:
            raise self._failure("could not be started or reached", self._cause)
        return self._tools

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        assert self._client is not None
        # A shared server may be ended by another rollout's call, earlier or at the same time.
        self._maybe_others = self.broken or self._calls > 0
        self._calls += 1
        try:
            return _text(await self._client.call_tool(name, arguments))
        except Exception as error:
            if _is_tool_error(error):
                return f"Error: {error}"
            caused_here = self._transport.can_be_ended and not self._maybe_others
            if _is_fatal(error, self._transport):
                await self.close()
            kind = Crash if caused_here else Failure
            raise self._failure(f"failed in a call to {name}", _cause(error), kind) from None
        finally:
            self._calls -= 1

    async def close(self) -> None:
        self.broken = True
        self._scope.cancel()
        try:
            await asyncio.wait([self._task])
        except asyncio.CancelledError:
            self._transport.kill()  # there is no time left to let it stop by itself
            raise

    async def _run(self, start_seconds: float) -> None:
        try:
            with self._scope, anyio.fail_after(start_seconds) as starting:
                # Output schemas go unchecked: the model gets what the server sent.
                transport = self._transport.open()
                async with Client(transport, cache=None, validate_tool_results=False) as client:
                    listed = await _list_tools(client)
                    self._tools = {t.name: _ServerTool(self, t.name, _spec(t)) for t in listed}
                    self._client, starting.deadline = client, float("inf")
                    self._transport.ready()
                    self._started_or_failed.set()
                    await anyio.sleep_forever()
        except TimeoutError:
            self._cause = f"no answer in {start_seconds:g} s"
        except Exception as error:
            self._cause = _cause(error)
        finally:
            self.broken = True
            self._started_or_failed.set()

    def _failure(self, what: str, cause: str, kind: type[Failure] = Failure) -> Failure:
        return kind(
            secrets.redact_text(f"The {self.name} {what}: {self._transport.explain(cause)}")
        )


@dataclass(frozen=True)
class _ServerTool:
    connection: Connection
    name: str
    spec: ToolSpec

    @property
    def origin(self) -> str:
        return f"{self.name} of the {self.connection.name}"

    async def run(self, arguments: str, state: Any) -> str:
        try:
            parsed = parse_arguments(arguments)
        except ValueError as error:
            return wrong_arguments(self.spec.name, error)
        # Redacted here, since a secret that the model has seen would be stored as its token ids.
        parts = parts_in(await self.connection.call(self.name, parsed))
        return join_texts([secrets.redact_text(p) if isinstance(p, str) else p for p in parts], "")


class _Stdio(Transport):
    """The transport for a subprocess. It keeps the end of stderr, to explain a failure."""

    can_be_ended = True

    def __init__(self, program: Program) -> None:
        self.name, self._program = program.name, program
        self._group: int | None = None
        self._stderr = b""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        command, *arguments = [*_PRINT_PID, *self._program.command]
        parameters = StdioServerParameters(
            command=command, args=arguments, env=self._program.env, cwd=self._program.folder
        )
        readable, writable = os.pipe()
        reading = asyncio.create_task(threads.call(self._read_errors, readable))
        try:
            with os.fdopen(writable, "w") as errors:
                async with stdio_client(parameters, errors) as streams:
                    yield streams
        finally:
            self.kill()
            await asyncio.wait([reading], timeout=_STDERR_WAIT_SECONDS)
            self.kill()  # in case its id had not been read yet

    def kill(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)

    def explain(self, cause: str) -> str:
        text = secrets.redact(self._stderr).decode(errors="replace").strip()
        lines = text[-_SHOWN_CHARACTERS:].splitlines()
        if not lines:
            return cause
        # Summaries show only an error's first line, and a traceback's last says the most.
        return "\n".join([f"{cause}. It last wrote: {lines[-1].strip()}", *lines[:-1]])

    def _read_errors(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            if _PRINT_PID and (line := pipe.readline().strip()).isdigit():
                self._group = int(line)
            while chunk := pipe.read(65536):
                self._stderr = (self._stderr + chunk)[-_KEPT_BYTES:]


class _Http(Transport):
    """The transport for a URL. It keeps a refused handshake's status, to explain a failure."""

    can_be_ended = False

    def __init__(self, remote: Remote) -> None:
        self.name, self._remote = remote.name, remote
        self._ready = False
        self._refusal = ""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        client = httpx2.AsyncClient(
            headers=self._remote.headers,
            timeout=None,  # the limits are the run's own
            limits=httpx2.Limits(max_connections=None),
            verify=_tls(),
            trust_env=False,
            proxy=self._remote.address.proxy(),
            event_hooks={"response": [self._check]},
        )
        transport = streamable_http_client(
            self._remote.url,
            http_client=client,
            max_sse_event_size=None,
            keep_open_on_network_error=True,
        )
        async with client, transport as streams:
            yield streams

    def ready(self) -> None:
        self._ready, self._refusal = True, ""

    def explain(self, cause: str) -> str:
        return self._remote.address.quote(f"{cause} ({self._refusal})" if self._refusal else cause)

    async def _check(self, response: httpx2.Response) -> None:
        """The SDK makes an outage look like a tool's own error, which the model would be shown."""
        if response.request.method != "POST" or response.status_code <= 400:
            return
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        if self._ready:
            raise httpx2.RequestError(status)
        self._refusal = status  # it may only be an older server, turning down the newest protocol


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def _without_secrets(record: logging.LogRecord) -> bool:
    """These loggers quote URLs, and their tracebacks quote whatever a server printed."""
    record.msg, record.args = secrets.redact_text(record.getMessage()), None
    record.exc_info = None
    return True


for _name in ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http"):
    logging.getLogger(_name).addFilter(_without_secrets)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise Failure(f"its list of tools has over {_MAX_PAGES} pages")


def _spec(tool: types.Tool) -> ToolSpec:
    """Model APIs refuse a schema with no `properties`."""
    schema = tool.input_schema | {"properties": tool.input_schema.get("properties", {})}
    return ToolSpec(safe_name(tool.name), tool.description or tool.title or "", schema)


def _text(result: types.CallToolResult) -> str:
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and all(b.type != "text" for b in result.content):
        parts.append(jsonio.dumps(result.structured_content).decode())
    text = join_texts(parts, "\n")
    if result.is_error and not text.startswith("Error: "):
        return join_texts(["Error: ", text], "")
    return text


def _part(block: types.ContentBlock) -> Part:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return " ".join(filter(None, [f"[link: {block.uri}]", block.name, block.description]))
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[resource: {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return _media(resource.blob, f"resource: {resource.uri}")
        case _:
            assert isinstance(block, types.ImageContent | types.AudioContent)
            return _media(block.data, f"{block.type}: {block.mime_type}")


def _media(data: str, label: str) -> Part:
    """The model may have chosen the file, so it is told of one that cannot be shown."""
    try:
        return any_media(data)
    except ValueError as error:
        return f"[{label}, not shown: {error}]"


def _is_tool_error(error: Exception) -> bool:
    """Many servers report bad arguments, and a tool's exceptions, as errors of the protocol."""
    garbled = (types.PARSE_ERROR, types.INVALID_REQUEST)  # as the SDK's transports report it
    return type(error) is MCPError and error.code not in garbled


def _is_fatal(error: Exception, transport: Transport) -> bool:
    """Over HTTP, one request can fail while others go on."""
    ended = isinstance(error, ConnectionClosedError) and transport.can_be_ended
    return ended or isinstance(error, SessionNotFoundError)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError):
        return str(error.__cause__ or "") or error.message
    return describe(error)
