"""Turn somebody else's conversations into the tokens that the policy would have sampled."""

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Series
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from pentagym.core import jsonio
from pentagym.core.errors import Failure
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Rollout, Tokens, Turn
from pentagym.models.templates.renderer import PROMPT_END_IDS, Renderer
from pentagym.trainer.sequences import TokenSequence, common_length, sequences_of

TOO_LONG = "past the model's context"

Objections = Callable[[Rollout], Series[str | None]]
"""For each turn of a conversation, why it may not be learned, or None."""
Prose = Callable[[Rollout], Series[Series[str]]]
"""For each turn, the pieces of its reply that could have been worded otherwise."""

# No model can predict one wording among many, so at full weight the noise in the gradient of prose
# drowns the few tokens that choose a tool or a value.
PROSE_WEIGHT = 0.2


@dataclass(frozen=True)
class _Place:
    """Where a branch has got to, as the policy would know it."""

    messages: tuple[Message, ...] = ()
    known: int = 0
    """How many of the messages have ids. The rest are of turns that were left out."""
    turn: int | None = None
    tools: tuple[ToolSpec, ...] = ()
    length: int = 0
    last_ids: list[int] = field(default_factory=list)
    call_ids: dict[str | None, str] = field(default_factory=dict)
    """From the logged ids of the last reply's calls to those that the policy's would get."""


class Demonstrations:
    """Conversations as sequences to imitate, at four bytes a token."""

    def __init__(
        self,
        rollouts: Iterable[Rollout],
        renderer: Renderer,
        context: int,
        objections: Objections | None = None,
        prose: Prose | None = None,
    ) -> None:
        self.read = self.turns = 0
        """Conversations, and the turns of them that can be learned."""
        self.overflowing = 0
        """Conversations that go on past the context."""
        self.left_out: Counter[str] = Counter()
        """Turns, by reason."""
        self._renderer, self._context, self._objections = renderer, context, objections
        self._prose = prose
        rendered = (sequences_of(self._with_tokens(rollout), 1.0) for rollout in rollouts)
        packed = (list(map(_pack, each)) for each in rendered)
        self._packed = [branches for branches in packed if branches]

    def __len__(self) -> int:
        return len(self._packed)

    def sequences(self, indices: Iterable[int]) -> list[TokenSequence]:
        packed = (branch for index in indices for branch in self._packed[index])
        return [
            TokenSequence(list(ids), list(at), [], 1.0, list(weights))
            for ids, at, weights in packed
        ]

    def sizes(self) -> list[tuple[int, int]]:
        """For each conversation, its tokens in a prefix that its neighbour shares, and the rest."""
        firsts = [branches[0][0] for branches in self._packed]
        sizes = []
        for at, branches in enumerate(self._packed):
            shared = common_length(firsts[at], firsts[at - 1]) if len(firsts) > 1 else 0
            sizes.append((shared, max(1, sum(len(ids) for ids, *_ in branches) - shared)))
        return sizes

    def _with_tokens(self, rollout: Rollout) -> Rollout:
        """The turns that can be learned. One that cannot stays in later turns' prompts."""
        kept: list[Turn] = []
        places: dict[int | None, _Place] = {None: _Place()}
        too_long: set[int | None] = set()
        reasons = self._objections(rollout) if self._objections else [None] * len(rollout.turns)
        prose = self._prose(rollout) if self._prose else [()] * len(rollout.turns)
        for index, (turn, reason) in enumerate(zip(rollout.turns, reasons, strict=True)):
            place = places[turn.parent]
            messages = (*place.messages, *(_citing(each, place.call_ids) for each in turn.inputs))
            if turn.parent in too_long:
                too_long.add(index)
            try:
                if reason or index in too_long:
                    raise Failure(reason or TOO_LONG)
                places[index] = self._take(turn, place, messages, prose[index], kept)
            except Failure as failure:
                self.left_out[str(failure)] += 1
                places[index] = replace(place, messages=(*messages, turn.reply), call_ids={})
                too_long |= {index} if str(failure) == TOO_LONG else set()
        self.read += 1
        self.overflowing += bool(too_long)
        self.turns += len(kept)
        return Rollout(rollout.task, turns=kept)

    def _take(
        self,
        turn: Turn,
        place: _Place,
        messages: tuple[Message, ...],
        prose: Series[str],
        kept: list[Turn],
    ) -> _Place:
        renderer = self._renderer
        if place.known and place.tools == turn.tools:
            new = renderer.continuation_ids(messages, turn.tools, place.known, place.last_ids[-1])
        else:
            new, place = renderer.prompt_ids(messages, turn.tools), _Place()
        target = renderer.reply_ids(turn.reply, turn.tools)
        if (length := place.length + len(new) + len(target)) > self._context:
            raise Failure(TOO_LONG)
        prompt_end = (place.last_ids + new)[-PROMPT_END_IDS:]
        read = renderer.parse(target, prompt_end, messages, turn.tools)
        if not _says_the_same(read, turn.reply):
            raise Failure("not something that this model's chat format can say in one turn")
        # A demonstration has no logprobs, so its weights follow its tokens in their place.
        tokens = Tokens(new, target, self._weights(turn, target, prose))
        kept.append(replace(turn, parent=place.turn, tokens=tokens))
        calls = zip(turn.reply.tool_calls, read.tool_calls, strict=True)
        return _Place(
            (*messages, read),
            len(messages) + 1,
            len(kept) - 1,
            turn.tools,
            length,
            prompt_end + target,
            {logged.id: own.id for logged, own in calls},
        )

    def _weights(self, turn: Turn, target: list[int], prose: Series[str]) -> list[float]:
        """The tokens of prose are those that the reply would not have without it."""
        if not prose:
            return [1.0] * len(target)
        rest = self._renderer.reply_ids(_without(turn.reply, prose), turn.tools)
        weights = [1.0] + [PROSE_WEIGHT] * (len(target) - 1)  # the first chooses to speak or call
        for at, _, size in SequenceMatcher(None, target, rest, False).get_matching_blocks():
            weights[at : at + size] = [1.0] * size
        return weights


def _pack(sequence: TokenSequence) -> tuple["array[int]", "array[int]", "array[float]"]:
    return array("i", sequence.ids), array("i", sequence.trained), array("f", sequence.logprobs)


def _without(reply: Message, texts: Series[str]) -> Message:
    def cut(whole: str) -> str:
        for line in (line for text in texts for line in (text, *text.splitlines())):
            escaped = (json.dumps(line, ensure_ascii=ascii)[1:-1] for ascii in (False, True))
            whole = next((whole.replace(s, "", 1) for s in (line, *escaped) if s in whole), whole)
        return whole

    calls = tuple(replace(call, arguments=cut(call.arguments)) for call in reply.tool_calls)
    return replace(reply, content=cut(reply.content), tool_calls=calls)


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
