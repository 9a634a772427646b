"""The reward for a logged turn: did the policy do what the logged agent did?"""

from dataclasses import dataclass

from pentagym.core.errors import RewardFailure, RunError
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.reward.actions import tool_calls_match
from pentagym.reward.claims import own_words
from pentagym.reward.expected import unusable
from pentagym.reward.judge_model import JudgeModel
from pentagym.reward.transcripts import Section, sections_of
from pentagym.reward.verdicts import YES_OR_NO

_QUESTION = (
    "Could the reply to grade stand in for the logged reply at this point of the conversation? It "
    "must state the same facts and decisions, ask the user for the same things, and add no claim "
    "that the conversation does not support. The wording may differ."
)


@dataclass(frozen=True, eq=False)
class Agreement:
    """0 or 1. The right tool alone earns nothing, or always calling the commonest would pay."""

    judge: JudgeModel | None
    __name__ = "agreement"

    @property
    def uses_model(self) -> bool:
        return self.judge is not None

    async def __call__(self, rollout: Rollout) -> Score:
        if not isinstance(rollout.task.answer, str):
            return _same_calls(rollout)
        same, reason = await self._same_words(rollout)
        return Score(same, {"text": same}, {"judge": reason})

    async def try_judge(self) -> None:
        """Raises RunError if the judge gives no verdict, as when its name is mistyped."""
        material = [Section("logged reply", "It is sent."), Section("reply to grade", "I sent it.")]
        try:
            if self.judge is not None:
                await self.judge.ask(material, _QUESTION, 1, YES_OR_NO)
        except RewardFailure as error:
            raise RunError(f"The judge failed a trial, so nothing was trained. {error}") from None
        finally:
            await self.close()

    async def close(self) -> None:
        if self.judge is not None:
            await self.judge.close()

    async def _same_words(self, rollout: Rollout) -> tuple[float, str]:
        task = rollout.task
        if self.judge is None:
            raise unusable(task, "a tool call, and there is no judge for replies in words")
        if rollout.tool_calls:
            return 0.0, "Not asked: it calls a tool, where the logged agent replied in words."
        if rollout.status is not Status.FINISHED:
            return 0.0, "Not asked: the reply is unfinished."
        if rollout.reply.split() == task.answer.split():
            return 1.0, "Not asked: it is the logged reply."
        if not own_words(rollout):
            return 0.0, "Not asked: the reply is empty or repeats the prompt."
        material = [
            *sections_of(task.messages),
            Section("logged reply", task.answer),
            Section("reply to grade", rollout.reply),
        ]
        ruling = await self.judge.ask(material, _QUESTION, 1, YES_OR_NO)
        return ruling.verdicts[0], ruling.reasons


def _same_calls(rollout: Rollout) -> Score:
    # A reply that was cut off may have been on its way to another call.
    finished = rollout.status is Status.FINISHED
    same = tool_calls_match(rollout) if finished else 0.0
    logged = sorted(call["name"] for call in rollout.task.answer)
    named = finished and logged == sorted(call.name for call in rollout.tool_calls)
    return Score(same, {"tool_name": float(named), "arguments": same})
