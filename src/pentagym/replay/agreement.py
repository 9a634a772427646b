"""The reward for a logged turn: did the policy do what the logged agent did?"""

from collections.abc import Sequence
from dataclasses import dataclass

from pentagym.core.description import Description
from pentagym.core.dialects.chat import read_tool
from pentagym.core.rollout import Rollout, Score
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.replay.replies import Differences, Reply, Reworded, compare_replies, read_reply
from pentagym.replay.turns import prose_paths
from pentagym.reward.judges.model import YES_OR_NO, Judgement, JudgeModel, Section, sections_of
from pentagym.reward.reply import own_text
from pentagym.runs.logs.turns import JUDGED, UNVERIFIED, logged_reply

_QUESTION = (
    "Could the reply to grade stand in for the logged reply at this point of the conversation? It "
    "must state the same facts and decisions, ask the user for the same things, and add no claim "
    "that the conversation does not support. The wording may differ."
)
_ONLY_PROSE = (
    "The two replies agree in their tool calls and exact values, which are not shown. Below is "
    "only their prose, from: "
)


@dataclass(frozen=True, eq=False)
class Agreement:
    """1 if all that could be checked agrees, else 0. Prose is checked only by a judge."""

    judge: JudgeModel | None
    __name__ = "agreement"

    def __fingerprint__(self) -> Description:
        return Description("agreement", **(self.judge.arguments() if self.judge else {}))

    @property
    def uses_model(self) -> bool:
        return self.judge is not None

    async def __call__(self, rollout: Rollout) -> Score:
        found = _differences(rollout)
        parts, reasons = found.parts | {UNVERIFIED: 0.0}, found.wrong
        if found.wrong or not found.reworded:
            return Score(float(not found.wrong), parts, reasons)
        if self.judge is None:
            names = ", ".join(text.name for text in found.reworded)
            return Score(1.0, parts | {UNVERIFIED: 1.0}, {UNVERIFIED: f"no judge read {names}"})
        (same,), reason = await ask_judge(self.judge, rollout.task, found.reworded)
        return Score(same, parts | {text.part: same for text in found.reworded}, {JUDGED: reason})

    async def close(self) -> None:
        if self.judge is not None:
            await self.judge.close()


async def ask_judge(judge: JudgeModel, task: Task, prose: Sequence[Reworded]) -> Judgement:
    """One question for all of a turn's prose. Raises RewardFailure if there is no verdict."""
    names = ", ".join(text.name for text in prose)
    whole = names == "text" and isinstance(task.answer, str)
    labels = [f"{text.name}: " * (len(prose) > 1) for text in prose]
    pairs = list(zip(labels, prose, strict=True))
    material = [
        *sections_of(task.messages),
        *([] if whole else [Section("note", _ONLY_PROSE + names)]),
        Section("logged reply", "\n".join(label + text.logged for label, text in pairs)),
        Section("reply to grade", "\n".join(label + text.given for label, text in pairs)),
    ]
    return await judge.ask(material, _QUESTION, 1, YES_OR_NO)


def _differences(rollout: Rollout) -> Differences:
    task = rollout.task
    # A reply that was cut off may have been on its way to anything, so it counts as none.
    finished = rollout.status is Status.FINISHED and bool(rollout.turns)
    given = read_reply(rollout.turns[-1].reply) if finished else Reply([], None, "")
    tools = list(map(read_tool, task.data.get("tools", ())))
    found = compare_replies(read_reply(logged_reply(task)), given, prose_paths(task), tools)
    if not finished:
        found.wrong = {"reply": "it is unfinished"}
    elif any(t.name == "text" and t.given for t in found.reworded) and not own_text(rollout):
        found.parts["text"], found.wrong["text"] = 0.0, "it only repeats the prompt"
    return found
