"""Model calls, as they pass through the gateway, joined into the conversations of a run folder."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.echoes import match_history
from pentagym.models.protocols import Completion, Request
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.recording_file import GrowingRollouts
from pentagym.rollout.recording_index import HistoryIndex
from pentagym.rollout.stored import ROLLOUTS_FILE, RUN_FILE, read_run

KIND = "gateway"
MOST_BRANCHES = 16
"""A rollout is written out at each call, so a common opening must not gather every session."""

_STATUS = {
    "end": Status.FINISHED,
    "token_limit": Status.OUT_OF_TOKENS,
    "context_limit": Status.OUT_OF_CONTEXT,
}


class Recording:
    """Creates the folder, or adds to an earlier recording of the same model."""

    def __init__(self, out: str | Path, model: Mapping[str, str]) -> None:
        self.conversations = self.calls = 0
        identity = dict(model)
        settings = {"base_url": identity.pop("base_url", None)}
        _check_same_model(Path(out).expanduser(), identity)
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(out, KIND, identity, settings))
            self.path = folder.path
            self._index = stack.enter_context(closing(HistoryIndex()))
            for rollout in folder.index:
                self._index.restore(rollout.task.id, rollout.turns)
                self.conversations += 1
                self.calls += len(rollout.turns)
            self._rollouts = stack.enter_context(
                closing(GrowingRollouts(self.path / ROLLOUTS_FILE))
            )
            stack.callback(lambda: folder.save(conversations=self.conversations, calls=self.calls))
            self._stack = stack.pop_all()

    def add(self, request: Request, result: Completion, seconds: float) -> None:
        """The call is on disk when this returns. Raises RunError if it cannot be written."""
        conversation, before = self._index.find(request.messages, request.tools)
        # Token ids stay out: each prompt was rendered afresh, so they would not join up.
        turn = Turn(
            None,
            tuple(request.messages),
            result.reply,
            tuple(request.tools),
            result.stop,
            result.usage,
        )
        rollout = self._continued(conversation, turn) or Rollout(_task(turn), turns=[turn])
        rollout.status = _STATUS[result.stop]
        rollout.seconds += seconds
        self._rollouts.put(rollout)
        self._index.add(rollout.task.id, before, result.reply)
        self.conversations += len(rollout.turns) == 1
        self.calls += 1

    def close(self) -> None:
        self._stack.close()

    def _continued(self, conversation: str | None, turn: Turn) -> Rollout | None:
        if conversation is None:
            return None
        rollout = self._rollouts.get(conversation)
        match, leaves = match_history(rollout.turns, turn.inputs, turn.tools), rollout.leaves()
        if match.parent is None or (match.parent not in leaves and len(leaves) >= MOST_BRANCHES):
            return None
        rollout.turns.append(replace(turn, parent=match.parent, inputs=match.inputs))
        return rollout


def _task(first: Turn) -> Task:
    return Task(first.inputs, id=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(6).hex()}")


def _check_same_model(folder: Path, identity: dict[str, str]) -> None:
    """A run folder with no rewards may be taken over by a changed run, but a recording may not."""
    lines = folder / ROLLOUTS_FILE
    if (folder / RUN_FILE).exists() and lines.exists() and lines.stat().st_size:
        run = read_run(folder)
        same = all(run["settings"].get(name) == value for name, value in identity.items())
        if run["kind"] == KIND and not same:
            earlier = run["settings"].get("model")
            raise InputError(f"{folder} records a different model ({earlier}). Use another --out.")
