"""What runs in each Ray worker: many rollouts at once, on one event loop.

Errors are returned, not raised, since Ray would log them and wrap them in its own.
"""

import asyncio
import pickle
import sys
from typing import Any, TextIO

from pentagym.core import jsonio, secrets
from pentagym.core.errors import InputError, PentagymError, RunError, describe
from pentagym.rollout.ray.cluster import restore_variables
from pentagym.rollout.runner import Runner
from pentagym.runs.records import write_rollout


class Worker:
    def __init__(self) -> None:
        restore_variables()
        sys.stdout, sys.stderr = _Redacted(sys.stdout), _Redacted(sys.stderr)
        self._running: set[asyncio.Task[Any]] = set()

    async def load(self, runner: bytes, folders: list[str]) -> PentagymError | None:
        """Not the constructor's job: Ray stores those arguments, and a runner holds API keys."""
        # For a sibling module that is imported only inside a function.
        sys.path += [folder for folder in folders if folder not in sys.path]
        try:
            self._runner: Runner = pickle.loads(runner)
        except Exception as error:
            return InputError(
                f"A Ray worker cannot load the environment ({_cause(error)}). Every machine "
                "needs the same packages installed."
            )
        return None

    async def run(self, unit: bytes) -> bytes | PentagymError:
        """The rollouts as a run folder has them, so `rollout.state` stays here."""
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        try:
            rollouts = await self._runner.run(*pickle.loads(unit))
            return secrets.redact(jsonio.dumps([write_rollout(rollout) for rollout in rollouts]))
        except PentagymError as error:
            return (InputError if isinstance(error, InputError) else RunError)(_cause(error))
        except Exception as error:
            return RunError(f"A Ray worker cannot run a rollout ({_cause(error)}).")
        finally:
            self._running.discard(task)

    async def stop(self) -> None:
        """Let rollouts that are cut short release what they hold, such as a sandbox."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._runner.close()


class _Redacted:
    """What a worker prints goes into Ray's logs."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(secrets.redact_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _cause(error: Exception) -> str:
    return secrets.redact_text(describe(error))
