"""Turn somebody else's conversations into the tokens that the policy would have sampled."""

from array import array
from collections import Counter
from collections.abc import Iterable
from collections.abc import Sequence as Series
from dataclasses import dataclass, replace

from pentagym.core import jsonio
from pentagym.core.errors import Failure
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Rollout, Tokens, Turn
from pentagym.models.rendering import Renderer
from pentagym.rollout.targets import TAMPERED, is_tampered
from pentagym.trainer.sequences import Sequence, sequences_of

TOO_LONG = "past the model's context"


@dataclass(frozen=True)
class _Place:
    """Where a branch has got to, as the policy would know it."""

    turn: int | None
    messages: tuple[Message, ...]
    ids: list[int]
    call_ids: dict[str | None, str]
    """From the logged ids of the last reply's calls to those that the policy's would get."""


class Demonstrations:
    """Conversations as sequences to imitate, at four bytes a token."""

    def __init__(self, rollouts: Iterable[Rollout], renderer: Renderer, context: int) -> None:
        self.turns = 0
        self.left_out: Counter[str] = Counter()
        """Turns, by reason."""
        self._renderer, self._context = renderer, context
        rendered = (sequences_of(self._with_tokens(rollout), 1.0) for rollout in rollouts)
        packed = ([(array("i", s.ids), array("i", s.trained)) for s in each] for each in rendered)
        self._packed = [branches for branches in packed if branches]

    def __len__(self) -> int:
        return len(self._packed)

    def sequences(self, indices: Iterable[int]) -> list[Sequence]:
        packed = (branch for index in indices for branch in self._packed[index])
        return [Sequence(list(ids), list(trained), [], 1.0) for ids, trained in packed]

    def _with_tokens(self, rollout: Rollout) -> Rollout:
        """The turns that can be learned. One that cannot stays in later turns' prompts."""
        kept: list[Turn] = []
        places: dict[int | None, _Place] = {}
        too_long: set[int | None] = set()
        for index, turn in enumerate(rollout.turns):
            try:
                if turn.parent in too_long:
                    raise Failure(TOO_LONG)
                place = places.get(turn.parent) or _fresh_start(rollout, index)
                places[index] = self._take(turn, place, kept)
            except Failure as reason:
                self.left_out[str(reason)] += 1
                too_long |= {index} if str(reason) == TOO_LONG else set()
        self.turns += len(kept)
        return Rollout(rollout.task, turns=kept)

    def _take(self, turn: Turn, place: _Place, kept: list[Turn]) -> _Place:
        if turn.stop != "end":
            raise Failure("cut off by a token limit")
        if is_tampered(turn.reply):
            raise Failure(TAMPERED)
        inputs = [_citing(message, place.call_ids) for message in turn.inputs]
        messages, renderer = (*place.messages, *inputs), self._renderer
        if place.ids:
            known = len(place.messages)
            new = renderer.continuation_ids(messages, turn.tools, known, place.ids[-1])
        else:
            new = renderer.prompt_ids(messages, turn.tools)
        prompt, target = place.ids + new, renderer.reply_ids(turn.reply, turn.tools)
        if len(prompt) + len(target) > self._context:
            raise Failure(TOO_LONG)
        read = renderer.parse(target, prompt, messages, turn.tools)
        if not _says_the_same(read, turn.reply):
            raise Failure("not something that this model's chat format can say in one turn")
        kept.append(replace(turn, parent=place.turn, tokens=Tokens(new, target, [])))
        calls = zip(turn.reply.tool_calls, read.tool_calls, strict=True)
        return _Place(
            len(kept) - 1, (*messages, read), prompt + target, {a.id: b.id for a, b in calls}
        )


def _fresh_start(rollout: Rollout, index: int) -> _Place:
    earlier = rollout.branch(index)[:-1]
    return _Place(None, tuple(m for turn in earlier for m in (*turn.inputs, turn.reply)), [], {})


def _citing(message: Message, call_ids: dict[str | None, str]) -> Message:
    if message.tool_call_id not in call_ids:
        return message
    return replace(message, tool_call_id=call_ids[message.tool_call_id])


def _says_the_same(read: Message, logged: Message) -> bool:
    same_text = read.content.split() == logged.content.split()
    return same_text and _actions(read.tool_calls) == _actions(logged.tool_calls)


def _actions(calls: Series[ToolCall]) -> list[tuple[str, object]]:
    try:
        return [(call.name, jsonio.loads(call.arguments or "{}")) for call in calls]
    except ValueError:
        raise Failure("a tool call with broken JSON") from None
