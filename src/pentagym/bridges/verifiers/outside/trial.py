"""Play and score one rollout with no model, to tell whether a package works on this release.

A trial changes the process for good, so the parent ends it afterwards.
"""

import asyncio
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from ...pipes import Json, explain
from . import reward_errors

_MOST_REPLIES = 10
_RETRY_SECONDS = 5
_REPLY = {
    "id": "trial",
    "object": "chat.completion",
    "created": 0,
    "model": "policy",
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "42"}}
    ],
}
_FIELDS = ("role", "content", "tool_calls", "model_dump")
_LIBRARIES = ("pydantic", "verifiers", "abc", "copy", "asyncio", "inspect")


class Trial:
    """A stand-in for the policy. Judges, sandboxes and other programs are out of reach."""

    def __init__(self) -> None:
        self._replies, self._withheld = 0, False
        # The reward functions that read the reply, and those that looked for another type.
        self._read: set[str] = set()
        self._missed: set[str] = set()
        self._server = HTTPServer(("127.0.0.1", 0), self._handler())
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        sys.addaudithook(self._withhold)

    async def run(self, service: Any, row: Json) -> tuple[str, bool]:
        """What went wrong, if anything, and whether it would with any reply."""
        playing = asyncio.create_task(self._play(service, row))
        while not (playing.done() or self._withheld):
            await asyncio.wait([playing], timeout=1)
        await asyncio.wait([playing], timeout=_RETRY_SECONDS)  # it may retry for minutes
        if blind := ", ".join(sorted(self._missed - self._read - {""})):
            return f"its reward {blind} does not see the reply, as it expects another type", True
        if self._withheld or self._replies > _MOST_REPLIES:
            return "", False
        error = playing.exception()
        return explain(error) if error else playing.result(), not self._replies

    async def _play(self, service: Any, row: Json) -> str:
        url = f"http://127.0.0.1:{self._server.server_port}/v1"
        await service.rollout("trial", row, True, url, "none")
        if isinstance(completion := service.completion("trial"), list):
            completion[:] = [
                self._watched(m) if m["role"] == "assistant" else m for m in completion
            ]
        (result,) = await service.score(["trial"])
        return str(result.get("error", ""))

    def _watched(self, message: Any) -> Any:
        """The same message, which notes how each reward function uses it."""
        read, missed = self._read, self._missed

        class WatchedDict(dict[str, Any]):
            def __getitem__(self, key: str) -> Any:
                read.add(reward_errors.running.get())
                return super().__getitem__(key)

            def get(self, key: str, default: Any = None) -> Any:
                read.add(reward_errors.running.get())
                return super().get(key, default)

            def __getattr__(self, name: str) -> Any:
                if name in ("role", "content"):
                    missed.add(reward_errors.running.get())
                raise AttributeError(f"'dict' object has no attribute {name!r}")

        if isinstance(message, dict):
            return WatchedDict(message)

        def attribute(self: Any, name: str) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
            if name in _FIELDS:
                read.add(reward_errors.running.get())
            # isinstance asks for the class only when the type is not the one it was given.
            elif name == "__class__" and caller.partition(".")[0] not in _LIBRARIES:
                missed.add(reward_errors.running.get())
            return object.__getattribute__(self, name)

        kind: Any = type(message)
        members = {"__getattribute__": attribute, "__module__": kind.__module__}
        return type(kind)(kind.__name__, (kind,), members).model_construct(**dict(message))

    def _withhold(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            allowed = arguments[1] == self._server.server_address
        elif event == "socket.getaddrinfo":
            allowed = arguments[0] in ("127.0.0.1", b"127.0.0.1")
        else:
            allowed = event not in ("subprocess.Popen", "os.system")
        if not allowed:
            self._withheld = True
            raise ConnectionRefusedError("A trial reaches nothing outside its process.")

    def _handler(self) -> type[BaseHTTPRequestHandler]:
        def reply(request: BaseHTTPRequestHandler) -> None:
            request.rfile.read(int(request.headers["Content-Length"]))
            self._replies += 1
            request.send_response(200 if self._replies <= _MOST_REPLIES else 400)
            request.send_header("Content-Type", "application/json")
            request.end_headers()
            request.wfile.write(json.dumps(_REPLY).encode())

        return type("Handler", (BaseHTTPRequestHandler,), {"do_POST": reply})
