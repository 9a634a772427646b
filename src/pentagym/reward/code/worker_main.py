"""The program that `workers` starts: it answers a line of JSON with a line of JSON."""

import importlib
import json
import resource
import signal
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from pentagym.core.errors import describe

_MEMORY = 2 << 30


def main(name: str) -> None:
    sys.stdout = sys.stderr  # what a library prints must not pass for an answer
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # By default this signal ends the process, even in the middle of one huge multiplication.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    try:
        module = importlib.import_module(name)
    except Exception as error:
        _send("error", describe(error))
        return
    with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    _send("done", None)
    for line in sys.stdin.buffer:
        _send(*_answer(module, *json.loads(line)))


def _answer(
    module: ModuleType, function: str, arguments: list[Any], seconds: float
) -> tuple[str, Any]:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return "done", getattr(module, function)(*arguments)
    except MemoryError:
        return "too_costly", None
    except Exception as error:
        return "error", describe(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _send(outcome: str, value: Any) -> None:
    print(json.dumps([outcome, value]), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
