"""Run checks that a reply could make endless, in processes that can be stopped.

A thread cannot be stopped, and 9^9^9^9 or a backtracking pattern would hold the interpreter's lock.
The limit is on processor time, so a busy machine cannot turn a right answer into a zero.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from pentagym.core.errors import RewardCrash, RewardFailure
from pentagym.reward.scoring import queued_in_thread

CPU_SECONDS = 5.0
_MAX_WORKERS = min(4, os.cpu_count() or 1)


class TooCostly(Exception):
    """The check used up its processor time or its memory."""


def call(module: str, function: str, *arguments: Any) -> Any:
    """Block until a worker has called the function. Arguments and result are JSON values."""
    pool = _pool
    with queued_in_thread():
        pool.slots.acquire()
    try:
        worker = pool.take(module)
        result = worker.call(function, arguments)
        pool.idle[module].append(worker)
        return result
    finally:
        pool.slots.release()


class _Worker:
    def __init__(self, module: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pentagym.reward.code.worker_main", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the run; a worker ends when its input does
        )
        with queued_in_thread():
            self._exchange(b"")

    def call(self, function: str, arguments: tuple[Any, ...]) -> Any:
        """The worker had started well, so a failure now comes from the reply: it is a crash."""
        try:
            return self._exchange(json.dumps([function, arguments, CPU_SECONDS]).encode() + b"\n")
        except RewardFailure as error:
            raise RewardCrash(str(error)) from None

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError):
            self.process.communicate()

    def _exchange(self, request: bytes) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            with suppress(BrokenPipeError):
                self.process.stdin.write(request)
                self.process.stdin.flush()
            return self._read(self.process.stdout.readline())
        except BaseException:
            self.stop()
            raise

    def _read(self, line: bytes) -> Any:
        if not line.endswith(b"\n"):
            status = self.process.wait()
            if status == -signal.SIGPROF:
                raise TooCostly
            raise RewardFailure(f"The process that checks answers ended with status {status}.")
        outcome, value = json.loads(line)
        if outcome == "too_costly":
            raise TooCostly
        if outcome == "error":
            raise RewardFailure(f"Checking the answer failed: {value}")
        return value


class _Pool:
    def __init__(self) -> None:
        self.slots = threading.Semaphore(_MAX_WORKERS)
        self.idle: dict[str, list[_Worker]] = {}

    def take(self, module: str) -> _Worker:
        idle = self.idle.setdefault(module, [])
        with suppress(IndexError):
            while (worker := idle.pop()).process.poll() is not None:
                worker.stop()
            return worker
        return _Worker(module)


_pool = _Pool()


def _forget_workers() -> None:
    """A forked child must not talk to its parent's workers."""
    global _pool
    _pool = _Pool()


@atexit.register
def _stop_workers() -> None:
    for idle in list(_pool.idle.values()):
        while idle:
            idle.pop().stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
