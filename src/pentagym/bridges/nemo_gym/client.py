"""HTTP to one of NeMo Gym's servers, which know a rollout by its cookies."""

import asyncio
from typing import Any, NamedTuple

import aiohttp

from pentagym.core import jsonio
from pentagym.core.dialect import Json
from pentagym.core.errors import Failure, InputError, describe
from pentagym.models.address import Address
from pentagym.models.connection import read_bounded
from pentagym.models.faults import Fault
from pentagym.models.throttle import socket_allowance

Jar = dict[str, str]

# Uvicorn hangs up after five idle seconds, and a tool call that met that could not be sent again.
_KEEP_ALIVE_SECONDS = 2.0


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def parsed(self) -> Any:
        """None if it is not JSON."""
        try:
            return jsonio.loads(self.body)
        except ValueError:
            return None


class Client:
    # With no __dict__, it stays out of a run's digest: Gym picks new ports at each start.
    __slots__ = ("_sessions", "address")

    def __init__(self, url: str, token: str = "") -> None:
        try:
            Address(url, "")
        except InputError:
            example = "http://127.0.0.1:11000"
            raise InputError(f"The server's URL is malformed. Write it as {example}") from None
        self.address = Address(url, token)
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    def __str__(self) -> str:
        return f"The NeMo Gym server at {self.address.base_url}"

    async def send(self, path: str, body: bytes | None = None, jar: Jar | None = None) -> Reply:
        """A POST, or with no body a GET. Raises Failure if no answer comes; sets no time limit."""
        headers = self.address.headers
        if jar:
            headers = headers | {"Cookie": "; ".join(map("=".join, jar.items()))}
        try:
            async with self._session().request(
                "GET" if body is None else "POST",
                self.address.url(path),
                data=None if body is None else aiohttp.BytesPayload(body),
                headers=headers,
                allow_redirects=False,
            ) as response:
                reply = Reply(response.status, await read_bounded(response.content))
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, Fault) as error:
            cause = self.address.quote(describe(error))
            raise Failure(f"{self} did not answer {path}: {cause}") from None
        if jar is not None:
            # As sent, since a cookie library would quote the signed values.
            for cookie in response.headers.getall("Set-Cookie", ()):
                name, _, value = cookie.partition(";")[0].strip().partition("=")
                jar[name] = value
        return reply

    def read(self, path: str, reply: Reply) -> Json:
        """The object in a reply. Anything else is a Failure."""
        if not reply.ok or not isinstance(found := reply.parsed(), dict):
            raise Failure(self.complaint(path, reply))
        return found

    def complaint(self, path: str, reply: Reply) -> str:
        words = self.address.quote(_words(reply))
        return f"{self} answered {path} with HTTP {reply.status}: {words}".removesuffix(": ")

    async def close(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()

    def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            socket_allowance()  # which raises the limit on open files
            self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
            )
        return self._sessions[loop]


def _words(reply: Reply) -> str:
    """FastAPI repeats the whole request in a 422, which would hide the field at fault."""
    found = reply.parsed()
    detail = found.get("detail") if isinstance(found, dict) else None
    if not isinstance(detail, list):
        return detail if isinstance(detail, str) else reply.body[:4000].decode(errors="replace")
    problems = [problem for problem in detail if isinstance(problem, dict)]
    return "; ".join(f"{problem.get('loc')}: {problem.get('msg')}" for problem in problems)
