"""Calls to an object in another Python process, as JSON lines on its standard input and output.

verifiers and Inspect pin versions that conflict with ours, so they run in processes of their own.
This file is used on both sides, so it needs only the standard library. Exported packages carry
their own copy of it, so the messages must stay as they are.
"""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import IO, Any

Json = dict[str, Any]

_CLOSING_SECONDS = 20.0
_STUCK_SECONDS = 120.0
_SHOWN_LINES = 10


class Problem(Exception):
    """Any error in the other process arrives as this. Its message is ready to show."""


class Outage(Problem):
    """A problem that the failed call is known not to have caused."""


class Process:
    """A running child. Threads do the waiting, so it works from any event loop, or from none."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], cwd: str, settings: Json
    ) -> None:
        pipe = subprocess.PIPE
        try:
            # A session of its own keeps Ctrl-C from it, and lets its children be ended with it.
            self._child = subprocess.Popen(
                command, env=env, cwd=cwd, start_new_session=True,
                stdin=pipe, stdout=pipe, stderr=pipe,
            )  # fmt: skip
        except OSError as error:
            raise Outage(f"Cannot start the environment's process: {error}") from None
        self.ended: str | None = None
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: SimpleQueue[Json | None] = SimpleQueue()
        self._stderr: deque[bytes] = deque(maxlen=_SHOWN_LINES)
        self._replies_read, self._stuck = 0, False
        self._watch: threading.Timer | None = None
        self._outbox.put(settings)
        self._listener = _thread(self._stderr.extend, self._child.stderr)
        self._reaper = _thread(self._reap)
        _thread(self._write, self._child.stdin)
        _thread(self._read, self._child.stdout)

    def ask(self, method: str, **arguments: Any) -> Future[Any]:
        """Cancelling the future cancels the call."""
        future: Future[Any] = Future()
        with self._lock:
            if self.ended is not None:
                raise Outage(self.ended)
            self._waiting[number := next(self._numbers)] = future
        self._outbox.put({"id": number, "method": method, "arguments": arguments})
        future.add_done_callback(partial(self._forget, number))
        return future

    async def call(self, method: str, **arguments: Any) -> Any:
        return await asyncio.wrap_future(self.ask(method, **arguments))

    def close(self) -> None:
        """Block until the process has ended."""
        self._outbox.put(None)
        self._reaper.join(_CLOSING_SECONDS)
        if self._reaper.is_alive():
            self._child.kill()
            self._reaper.join()

    def _forget(self, number: int, future: Future[Any]) -> None:
        with self._lock:
            del self._waiting[number]
        if future.cancelled():
            self._kill_if_stuck()
            self._outbox.put({"id": number})

    def _kill_if_stuck(self) -> None:
        """Code that never returns, in one rollout, would make every later one time out too."""
        replies_read = self._replies_read

        def check() -> None:
            self._watch = None
            if self._replies_read == replies_read and self.ended is None:
                self._stuck = True
                self._child.kill()

        if replies_read and self._watch is None:  # before its first reply, it is loading
            watch = self._watch = threading.Timer(_STUCK_SECONDS, check)
            watch.daemon = True
            watch.start()

    def _write(self, stream: IO[bytes]) -> None:
        with suppress(OSError), stream:
            while (message := self._outbox.get()) is not None:
                _send(stream, message)

    def _read(self, stream: IO[bytes]) -> None:
        reason = None
        for line in stream:
            try:
                reply = json.loads(line)
                reason = reply.get("fatal")
            except (ValueError, AttributeError):  # printed as Python started, or cut off by a crash
                continue
            self._replies_read += 1
            if reason is not None:
                self._outbox.put(None)  # so that it ends, even if a thread of its own is stuck
            elif future := self._waiting.get(reply.get("id")):
                _settle(future, reply)
        self._reaper.join()
        self._listener.join(1)
        with self._lock:
            self.ended = reason or self._exit_reason()
            waiting = list(self._waiting.values())
        self._outbox.put(None)
        for future in waiting:
            _settle(future, {"error": self.ended, "outage": self._stuck or len(waiting) > 1})

    def _reap(self) -> None:
        """Children that it left behind would hold the pipes open."""
        self._child.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _exit_reason(self) -> str:
        if self._stuck:
            return f"The environment's process was stuck for {_STUCK_SECONDS:g} s, and was ended."
        output = b"".join(list(self._stderr)).decode(errors="replace").strip()[-1000:]
        ending = f"The environment's process ended with status {self._child.returncode}"
        return f"{ending}: {output}" if output else f"{ending}."


class Child:
    """A process that is started when it is needed, and again after it has ended."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], cwd: str, settings: Json
    ) -> None:
        self._arguments = command, variables, cwd, settings
        self._process: Process | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Child, self._arguments

    def running(self) -> Process:
        if self._process is None or self._process.ended is not None:
            command, variables, cwd, settings = self._arguments
            self._process = Process(command, {**os.environ, **variables}, cwd, settings)
        return self._process

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.close()


def serve(make: Callable[..., Any]) -> None:
    """Answer the parent's calls until it closes the pipe. `make(**settings)` builds the service.

    That has async methods for the parent to call, and the async context manager `serving()`.
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # What an environment prints or reads must not be taken for a message.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    replies.write(b"\n")  # ends any line that was printed as Python started
    inbox: SimpleQueue[bytes] = SimpleQueue()
    _thread(_receive, requests, inbox)
    try:
        # Outside the event loop, as environments may run one of their own while they load.
        service = make(**json.loads(inbox.get()))
        asyncio.run(_serve(service, inbox, replies))
    except (Exception, SystemExit) as error:
        text, first = explain(error), error.__context__
        if first and not (error.__suppress_context__ or str(first) in text):
            text += f" (while handling {explain(first)})"  # often the real fault, as a download
        _send(replies, {"fatal": text})
        sys.exit(1)


def explain(error: BaseException) -> str:
    """Describe an error with its cause, which verifiers often wraps in an empty error."""
    if isinstance(error, Problem):
        return str(error)
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(explain, error.exceptions))
    text, cause = f"{type(error).__name__}: {error}".removesuffix(": "), error.__cause__
    return text if cause is None or str(cause) in text else f"{text} ({explain(cause)})"


def _receive(requests: IO[bytes], inbox: SimpleQueue[bytes]) -> None:
    for line in requests:
        inbox.put(line)
    inbox.put(b"")
    # The parent may have been killed, so nobody else would end a process that is stuck.
    threading.Event().wait(_CLOSING_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


async def _serve(service: Any, inbox: SimpleQueue[bytes], replies: IO[bytes]) -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()
    calls: dict[int, asyncio.Task[None]] = {}

    def forward() -> None:
        with suppress(RuntimeError):  # the loop has closed
            while True:
                loop.call_soon_threadsafe(lines.put_nowait, inbox.get())

    def forget(number: int, call: asyncio.Task[None]) -> None:
        del calls[number]

    _thread(forward)
    async with service.serving():
        while line := await lines.get():
            number = (request := json.loads(line))["id"]
            if "method" in request:
                calls[number] = asyncio.create_task(_answer(service, request, replies))
                calls[number].add_done_callback(partial(forget, number))
                continue
            if number in calls:
                calls[number].cancel()
            with suppress(OSError):
                _send(replies, {})  # shows that it is not stuck
        for call in calls.values():
            call.cancel()
        await asyncio.gather(*calls.values(), return_exceptions=True)


async def _answer(service: Any, request: Json, replies: IO[bytes]) -> None:
    try:
        result = await getattr(service, request["method"])(**request["arguments"])
        _send(replies, {"id": request["id"], "result": result})
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        with suppress(OSError):
            outage = isinstance(error, Outage)
            _send(replies, {"id": request["id"], "error": explain(error), "outage": outage})


def _send(stream: IO[bytes], message: Json) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def _settle(future: Future[Any], reply: Json) -> None:
    with suppress(InvalidStateError):  # it has been cancelled
        if "error" in reply:
            future.set_exception((Outage if reply.get("outage") else Problem)(reply["error"]))
        else:
            future.set_result(reply["result"])


def _thread(work: Callable[..., Any], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
