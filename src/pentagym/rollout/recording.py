"""Model calls, as they pass through the gateway, joined into the conversations of a run folder."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pentagym.core.rollout import Rollout, Turn
from pentagym.harness.echoes import match_history
from pentagym.harness.episode import STATUS_AFTER
from pentagym.models.protocols import Completion, Request
from pentagym.rollout import logged
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.recording_file import Attempt, GrowingRollouts
from pentagym.rollout.recording_index import HistoryIndex
from pentagym.rollout.stored import ROLLOUTS_FILE

MOST_BRANCHES = 16
"""A rollout is written out at each call, so a common opening must not gather every session."""


class Recording:
    """Creates the folder, or adds to an earlier recording of the same model."""

    def __init__(self, out: str | Path, model: Mapping[str, str]) -> None:
        self.conversations = self.calls = 0
        identity = dict(model)
        settings = {"base_url": identity.pop("base_url", None)}
        with ExitStack() as stack:
            folder = stack.enter_context(RunFolder(out, logged.KIND, identity, settings))
            self.path = folder.path
            self._index = stack.enter_context(closing(HistoryIndex()))
            for rollout in folder.index:
                self._index.restore((rollout.task.id, rollout.sample), rollout.turns)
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
        rollout = self._continued(conversation, turn) or self._begun(turn)
        rollout.status = STATUS_AFTER[result.stop]
        rollout.seconds += seconds
        self._rollouts.put(rollout)
        self._index.add((rollout.task.id, rollout.sample), before, result.reply)
        self.conversations += len(rollout.turns) == 1
        self.calls += 1

    def close(self) -> None:
        self._stack.close()

    def _begun(self, turn: Turn) -> Rollout:
        task = logged.logged_task(turn.inputs)
        return Rollout(task, self._rollouts.next_sample(task.id), [turn])

    def _continued(self, conversation: Attempt | None, turn: Turn) -> Rollout | None:
        if conversation is None:
            return None
        rollout = self._rollouts.get(conversation)
        match, leaves = match_history(rollout.turns, turn.inputs, turn.tools), rollout.leaves()
        if match.parent is None or (match.parent not in leaves and len(leaves) >= MOST_BRANCHES):
            return None
        rollout.turns.append(replace(turn, parent=match.parent, inputs=match.inputs))
        return rollout
