"""How much computing the logs' conversations take, from tokenizing a sample of them."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from statistics import fmean, median

from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.models.templates.images import PromptImage
from pentagym.models.templates.renderer import Renderer
from pentagym.runs.curation import Curated
from pentagym.trainer.sequences import Demonstrations, TokenSequence

_MAX_CONVERSATIONS, _MAX_SECONDS = 400, 8.0
_TIMED_IMAGES = 3


@dataclass(frozen=True)
class Work:
    """What a pass over some sequences computes."""

    tokens: float
    pairs: float
    """Pairs of a token and an earlier one that it attends to."""
    targets: float = 0.0
    lengths: tuple[int, ...] = ()
    """The lengths of typical sequences."""

    def __add__(self, other: "Work") -> "Work":
        sums = self.tokens + other.tokens, self.pairs + other.pairs, self.targets + other.targets
        return Work(*sums, self.lengths or other.lengths)

    def __mul__(self, times: float) -> "Work":
        return Work(self.tokens * times, self.pairs * times, self.targets * times, self.lengths)

    def share_over(self, length: int) -> float:
        """The share of the tokens by which the sequences are longer."""
        return sum(max(0, n - length) for n in self.lengths) / max(1, sum(self.lengths))


def span(start: float, stop: float) -> Work:
    """The tokens between two positions of one sequence."""
    return Work(stop - start, (stop**2 - start**2) / 2)


@dataclass(frozen=True)
class Workload:
    """Means are over the conversations that have a turn to learn."""

    conversation: Work
    """Without the shared prefix."""
    prefix: int
    turns: float
    reply: float
    """Tokens, on average."""
    longest_reply: int
    context: float
    """Tokens before a reply's, on average."""
    usable: float
    """The share of the training conversations that have a turn to learn."""
    left_out: dict[str, int]
    """Training turns, by reason. An estimate unless `exact`."""
    exact: bool
    seconds: float
    """The time to tokenize a conversation."""
    overflowing: float = 0.0
    """The share of conversations that go on past the context."""
    prompts: tuple[list[int], ...] = ()
    """The first turns' prompts, as many as an evaluation has in flight."""
    images: float = 0.0
    """The distinct images that a conversation adds, on average."""
    some_images: tuple[PromptImage, ...] = ()

    def without_first(self, tokens: int) -> "Workload":
        """Had the shared prefix been shorter by so many."""
        cut, whole = min(tokens, self.prefix), self.conversation
        lengths = tuple(max(1, length - cut) for length in whole.lengths)
        shorter = replace(whole, pairs=whole.pairs - whole.tokens * cut, lengths=lengths)
        return replace(
            self, conversation=shorter, prefix=self.prefix - cut, context=self.context - cut
        )


def read_workload(curated: Curated, renderer: Renderer, context: int) -> Workload:
    started, total = time.monotonic(), curated.counts["train"]
    sample = curated.sample("train", _MAX_CONVERSATIONS)
    in_time = takewhile(lambda _: time.monotonic() < started + _MAX_SECONDS, sample)
    tokenized = Demonstrations(in_time, renderer, context, curated.objections)
    seconds = (time.monotonic() - started) / max(1, tokenized.read)
    if not len(tokenized):
        reasons = tokenized.left_out_text()
        raise InputError(f"{curated.run} has no turn that this model can learn{reasons}.")
    prefix = int(median(shared for shared, _ in tokenized.sizes()))
    sequences = tokenized.sequences(range(len(tokenized)))
    lengths = tuple(len(sequence.ids) for sequence in sequences)
    whole = sum((span(min(prefix, n - 1), n) for n in lengths), Work(0, 0, 0, lengths))
    replies = [size for sequence in sequences for _, size in _replies(sequence)]
    prompts = (sequence.ids[:at] for sequence in sequences for at, _ in _replies(sequence))
    images = dict.fromkeys(shown for sequence in sequences for shown in sequence.images)
    scale = Counter(
        {why: round(n * total / tokenized.read) for why, n in tokenized.left_out.items()}
    )
    return Workload(
        conversation=(whole + Work(0, 0, sum(replies))) * (1 / len(tokenized)),
        prefix=prefix,
        turns=tokenized.turns / len(tokenized),
        reply=fmean(replies),
        longest_reply=max(replies),
        context=fmean(at for sequence in sequences for at in sequence.trained),
        usable=len(tokenized) / tokenized.read,
        left_out=dict(scale.most_common()),
        exact=tokenized.read == total,
        seconds=seconds,
        prompts=tuple(islice(prompts, defaults.EVAL_CONCURRENCY)),
        overflowing=tokenized.overflowing / tokenized.read,
        images=len(images) / len(tokenized),
        some_images=tuple(islice(images, _TIMED_IMAGES)),
    )


def _replies(sequence: TokenSequence) -> Iterator[tuple[int, int]]:
    """Where each reply begins, and its length."""
    trained = sequence.trained
    starts = [at for at in range(len(trained)) if not at or trained[at - 1] + 1 != trained[at]]
    return ((trained[start], stop - start) for start, stop in pairwise([*starts, len(trained)]))
