"""Test a solution that may try to cheat: it runs in one sandbox, and the tests in another.

The host relays the tests' calls and the solution's replies. Only the tests' side gives the verdict.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from pentagym.core.errors import RewardCrash, RewardFailure, SandboxFailure
from pentagym.sandbox.box import Result, Sandbox
from pentagym.sandbox.launch import last_line, program
from pentagym.system.clock import holding

_SETUP_SECONDS = 60.0
_SECONDS_PER_CALL = 0.0005  # at least, so that an endless run of quick calls also ends in time
_cores: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()


async def run_hidden_tests(
    tests: str, files: Mapping[str, bytes], seconds: float, make: Callable[[], Sandbox]
) -> dict[str, str]:
    """Why each test failed, by name. The text is empty for one that passed."""
    runner = program(["values", "remote", "run_tests"], tests, _modules(files))
    async with _cpu_core(), make() as test_sandbox, make() as solution_sandbox:
        solution = _Solution(solution_sandbox, seconds)
        await solution.start(files)
        data, command = runner.source, runner.command()
        while True:
            result, line = await test_sandbox.exchange(command, data, seconds + _SETUP_SECONDS)
            if not line:
                raise RewardCrash(f"The tests' own process {_how_it_ended(result)}")
            if line.count(b"\n") > 1:  # where its middle was cut out
                raise RewardFailure("The tests passed the solution a value of over 8 MiB.")
            message = json.loads(line)
            if "broken" in message:
                raise RewardFailure(f"The tests are broken: {message['broken']}")
            if "results" in message:
                return dict(message["results"])
            data = await solution.answer(json.dumps(message["request"]).encode() + b"\n")


class _Solution:
    def __init__(self, sandbox: Sandbox, seconds: float) -> None:
        self._sandbox = sandbox
        self._seconds = self._left = seconds
        self._program = program(["values", "solution"])
        self._command = self._program.command()

    async def start(self, files: Mapping[str, bytes]) -> None:
        """None of the solution has run yet, so a failure here is not the solution's."""
        try:
            for path, content in files.items():
                await self._sandbox.put(path, content)
        except OSError as error:
            raise RewardFailure(f"Cannot copy the solution: {error}") from None
        result, line = await self._sandbox.exchange(
            self._command, self._program.source, _SETUP_SECONDS
        )
        if not line:
            raise SandboxFailure(f"The process for the solution {_how_it_ended(result)}")

    async def answer(self, request: bytes) -> bytes:
        result, line = await self._sandbox.exchange(self._command, request, self._left)
        # Timed inside, so that a busy event loop costs the solution nothing.
        self._left -= max(result.seconds, _SECONDS_PER_CALL)
        if self._left <= 0 or result.limit == "time":
            return _stopped(f"The solution took over {self._seconds:g} s.")
        if not line.endswith(b"\n"):
            return _stopped(f"The solution {_how_it_ended(result)}")
        if line.count(b"\n") > 1:
            return _stopped("The solution's answer was too large, or more than one.")
        return line


@asynccontextmanager
async def _cpu_core() -> AsyncIterator[None]:
    """Run one suite for each core: with hundreds at once, correct solutions would time out."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = _cores.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(count or 1))
    async with holding(cores):
        yield


def _modules(files: Mapping[str, bytes]) -> list[str]:
    paths = [path.removesuffix(".py") for path in files if path.endswith(".py")]
    return [path.removesuffix("/__init__").replace("/", ".") for path in paths]


def _stopped(reason: str) -> bytes:
    return json.dumps({"stopped": reason}).encode() + b"\n"


def _how_it_ended(result: Result) -> str:
    if result.limit:
        return f"passed the limit on {result.limit}."
    return f"exited with status {result.exit_code}. {last_line(result.stderr):.300}".strip()
