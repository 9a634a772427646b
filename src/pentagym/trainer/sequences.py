"""Token sequences to train on: from sampled rollouts for RL, and from demonstrations for SFT."""

import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from pentagym.core import jsonio
from pentagym.core.errors import Failure, InputError, RunError
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Rollout, Tokens, Turn
from pentagym.models.controls import Unsupported
from pentagym.models.templates.images import PromptImage, images_in, keyed
from pentagym.models.templates.renderer import PROMPT_END_IDS, Renderer

TOO_LONG = "past the model's context"

SkipReasons = Callable[[Rollout], Sequence[str | None]]
"""For each turn of a conversation, why it may not be learned, or None."""
ProseParts = Callable[[Rollout], Sequence[Sequence[str]]]
"""For each turn, the parts of its reply that could have been worded otherwise."""

# No model can predict one wording among many, so at full weight the noise in the gradient of prose
# drowns the few tokens that choose a tool or a value.
_PROSE_WEIGHT = 0.2


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One branch of a rollout. The lists after `trained` have an entry for each trained token."""

    ids: list[int]
    """An image's positions have keys in place of ids: see `models.templates.images`."""
    trained: list[int]
    """Positions in `ids` of the tokens to learn from."""
    logprobs: list[float]
    """The sampler's logprobs. A demonstration has none."""
    advantage: float
    weights: list[float] = field(default_factory=list)
    """Weights in the cross-entropy loss. Empty weighs every token 1."""
    versions: list[int] = field(default_factory=list)
    """The version of the policy that sampled the token."""
    images: list[PromptImage] = field(default_factory=list)
    """Those that have keys in `ids`. Holding them keeps the keys valid, in any process."""

    @property
    def inputs(self) -> list[int]:
        """The last token is only ever a target."""
        return self.ids[:-1]


def sequences_of(
    rollout: Rollout, advantage: float, weights: Sequence[Sequence[float]] = ()
) -> Iterator[TokenSequence]:
    """A sequence for each branch. A turn that branches share is trained in the first only.

    `weights` has the loss weights of each turn's tokens.
    """
    seen: set[int] = set()
    weights_by_turn = dict(zip(map(id, rollout.turns), weights, strict=False))
    has_images = any(message.media for turn in rollout.turns for message in turn.inputs)
    for leaf in rollout.leaves():
        sequence = TokenSequence([], [], [], advantage)
        for turn in rollout.branch(leaf):
            if (tokens := turn.tokens) is None:
                raise RunError(f"A turn of task {rollout.task.id} has no token ids to train on.")
            sequence.ids.extend(keyed(tokens.prompt_ids) if has_images else tokens.prompt_ids)
            sequence.images.extend(images_in(tokens.prompt_ids) if has_images else ())
            start = len(sequence.ids)
            sequence.ids.extend(tokens.sampled_ids)
            if id(turn) not in seen:
                seen.add(id(turn))
                sequence.trained.extend(range(start, len(sequence.ids)))
                sequence.logprobs.extend(tokens.logprobs)
                sequence.weights.extend(weights_by_turn.get(id(turn), ()))
                sequence.versions.extend([tokens.policy_version] * len(tokens.sampled_ids))
        if not sequence.images and has_images:
            _check_has_no_images(rollout, leaf)
        yield sequence


def _check_has_no_images(rollout: Rollout, leaf: int) -> None:
    """Stored ids do not say which image a placeholder stands for."""
    if any(message.media for turn in rollout.branch(leaf) for message in turn.inputs):
        raise RunError(f"The token ids of task {rollout.task.id} have lost their images.")


def input_tokens(sequences: Iterable[TokenSequence]) -> int:
    """How many tokens a pass computes if it shares no prefix."""
    return sum(len(sequence.ids) - 1 for sequence in sequences)


def trained_tokens(sequences: Iterable[TokenSequence]) -> int:
    return sum(len(sequence.trained) for sequence in sequences)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))


@dataclass(frozen=True)
class _Branch:
    """A branch of a conversation so far, as the policy would have seen it."""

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
    """Another model's conversations, as the tokens that the policy would have sampled.

    They are packed at four bytes a token, or eight with images.
    """

    def __init__(
        self,
        rollouts: Iterable[Rollout],
        renderer: Renderer,
        context: int,
        objections: SkipReasons | None = None,
        prose: ProseParts | None = None,
    ) -> None:
        self.read = self.turns = 0
        """Conversations, and the turns of them that can be learned."""
        self.overflowing = 0
        """Conversations that go on past the context."""
        self.left_out: Counter[str] = Counter()
        """Turns, by reason."""
        self._renderer, self._context, self._objections = renderer, context, objections
        self._prose = prose
        packed = (list(map(_pack, self._tokenize(rollout))) for rollout in rollouts)
        self._packed = [branches for branches in packed if branches]

    def __len__(self) -> int:
        return len(self._packed)

    def sequences(self, indices: Iterable[int]) -> list[TokenSequence]:
        packed = (branch for index in indices for branch in self._packed[index])
        return [
            TokenSequence(list(ids), list(at), [], 1.0, list(weights), images=list(images))
            for ids, at, weights, images in packed
        ]

    def sizes(self) -> list[tuple[int, int]]:
        """For each conversation, its tokens in a prefix that its neighbour shares, and the rest."""
        firsts = [branches[0][0] for branches in self._packed]
        sizes = []
        for at, branches in enumerate(self._packed):
            shared = common_length(firsts[at], firsts[at - 1]) if len(firsts) > 1 else 0
            sizes.append((shared, max(1, sum(len(ids) for ids, *_ in branches) - shared)))
        return sizes

    def left_out_text(self) -> str:
        """A clause for each reason, to append to a sentence."""
        return "".join(f"; {n} left out, {why}" for why, n in self.left_out.items())

    def _tokenize(self, rollout: Rollout) -> Iterator[TokenSequence]:
        """A turn that cannot be learned is not trained, but stays in later turns' prompts."""
        kept: list[tuple[Turn, list[float]]] = []
        branches: dict[int | None, _Branch] = {None: _Branch()}
        too_long: set[int | None] = set()
        reasons = self._objections(rollout) if self._objections else [None] * len(rollout.turns)
        self._check_takes_media(rollout, reasons)
        prose = self._prose(rollout) if self._prose else [()] * len(rollout.turns)
        for index, (turn, reason) in enumerate(zip(rollout.turns, reasons, strict=True)):
            branch = branches[turn.parent]
            inputs = (_with_call_id(message, branch.call_ids) for message in turn.inputs)
            messages = (*branch.messages, *inputs)
            if turn.parent in too_long:
                too_long.add(index)
            try:
                if reason or index in too_long:
                    raise Failure(reason or TOO_LONG)
                branches[index] = self._add_turn(turn, branch, messages, prose[index], kept)
            except (Failure, Unsupported) as failure:
                self.left_out[str(failure)] += 1
                branches[index] = replace(branch, messages=(*messages, turn.reply), call_ids={})
                too_long |= {index} if str(failure) == TOO_LONG else set()
        self.read += 1
        self.overflowing += bool(too_long)
        self.turns += len(kept)
        tokenized = Rollout(rollout.task, turns=[turn for turn, _ in kept])
        return sequences_of(tokenized, 1.0, [weights for _, weights in kept])

    def _check_takes_media(self, rollout: Rollout, reasons: Sequence[str | None]) -> None:
        """To leave those turns out would train a text-only model on a part of the job."""
        if isinstance(self._renderer.images, str):
            turns = (turn for turn, why in zip(rollout.turns, reasons, strict=True) if not why)
            try:
                self._renderer.check_media([message for turn in turns for message in turn.inputs])
            except Unsupported as error:
                raise InputError(
                    f"In conversation {rollout.task.id}: {error}. To leave out the replies that "
                    "saw one, use `pentagym import --drop-media`."
                ) from None

    def _add_turn(
        self,
        turn: Turn,
        branch: _Branch,
        messages: tuple[Message, ...],
        prose: Sequence[str],
        kept: list[tuple[Turn, list[float]]],
    ) -> _Branch:
        renderer = self._renderer
        if branch.known and branch.tools == turn.tools:
            new = renderer.continuation_ids(messages, turn.tools, branch.known, branch.last_ids[-1])
        else:
            new, branch = renderer.prompt_ids(messages, turn.tools), _Branch()
        prompt_end = (branch.last_ids + new)[-PROMPT_END_IDS:]
        target = renderer.reply_ids(turn.reply, turn.tools, prompt_end)
        if (length := branch.length + len(new) + len(target)) > self._context:
            raise Failure(TOO_LONG)
        parsed = renderer.parse(target, prompt_end, messages, turn.tools)
        if not _same_reply(parsed, turn.reply):
            raise Failure("not something that this model's chat format can say in one turn")
        inputs, tokens = messages[branch.known :], Tokens(new, target, [])
        tokenized = replace(turn, parent=branch.turn, inputs=inputs, tokens=tokens)
        kept.append((tokenized, self._weights(turn, prompt_end, target, prose)))
        calls = zip(turn.reply.tool_calls, parsed.tool_calls, strict=True)
        return _Branch(
            (*messages, parsed),
            len(messages) + 1,
            len(kept) - 1,
            turn.tools,
            length,
            prompt_end + target,
            {logged.id: own.id for logged, own in calls},
        )

    def _weights(
        self, turn: Turn, prompt_end: list[int], target: list[int], prose: Sequence[str]
    ) -> list[float]:
        """The tokens of prose are those that the reply would not have without it."""
        if not prose:
            return [1.0] * len(target)
        rest = self._renderer.reply_ids(_without(turn.reply, prose), turn.tools, prompt_end)
        weights = [1.0] + [_PROSE_WEIGHT] * (len(target) - 1)  # the first picks text or a call
        for at, _, size in SequenceMatcher(None, target, rest, False).get_matching_blocks():
            weights[at : at + size] = [1.0] * size
        return weights


def _pack(
    sequence: TokenSequence,
) -> tuple["array[int]", "array[int]", "array[float]", tuple[PromptImage, ...]]:
    ids = array("q" if sequence.images else "i", sequence.ids)
    return ids, array("i", sequence.trained), array("f", sequence.weights), (*sequence.images,)


def _without(reply: Message, texts: Sequence[str]) -> Message:
    def cut(whole: str) -> str:
        for line in (line for text in texts for line in (text, *text.splitlines())):
            escaped = (json.dumps(line, ensure_ascii=ascii)[1:-1] for ascii in (False, True))
            whole = next((whole.replace(s, "", 1) for s in (line, *escaped) if s in whole), whole)
        return whole

    calls = tuple(replace(call, arguments=cut(call.arguments)) for call in reply.tool_calls)
    return replace(reply, content=cut(reply.content), tool_calls=calls)


def _with_call_id(message: Message, call_ids: dict[str | None, str]) -> Message:
    if message.tool_call_id not in call_ids:
        return message
    return replace(message, tool_call_id=call_ids[message.tool_call_id])


def _same_reply(parsed: Message, logged: Message) -> bool:
    same_text = parsed.content.split() == logged.content.split()
    return same_text and _parsed_calls(parsed.tool_calls) == _parsed_calls(logged.tool_calls)


def _parsed_calls(calls: Sequence[ToolCall]) -> list[tuple[str, object]]:
    try:
        return [(call.name, jsonio.loads(call.arguments or "{}")) for call in calls]
    except ValueError:
        raise Failure("a tool call with broken JSON") from None
