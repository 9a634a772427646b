"""Turn rollouts into token sequences, and split many of them into micro-batches."""

from collections.abc import Iterator
from collections.abc import Sequence as Series
from dataclasses import dataclass
from itertools import pairwise

from pentagym.core.errors import RunError
from pentagym.core.rollout import Rollout

# A shorter shared prefix is cheaper to compute again than to give a pass of its own.
_MIN_TRUNK = 48


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One branch of a rollout."""

    ids: list[int]
    trained: list[int]
    """Positions in `ids` of the tokens to learn from."""
    logprobs: list[float]
    """The sampler's, for those tokens."""
    advantage: float
    weights: Series[float] = ()
    """In a supervised loss, for those tokens. Empty weighs them all 1."""

    @property
    def inputs(self) -> list[int]:
        """The last token is only ever a target."""
        return self.ids[:-1]


def sequences_of(rollout: Rollout, advantage: float) -> Iterator[TokenSequence]:
    """One for each branch. A turn that several branches share is trained in the first only."""
    seen: set[int] = set()
    for leaf in rollout.leaves():
        sequence = TokenSequence([], [], [], advantage)
        for turn in rollout.branch(leaf):
            if turn.tokens is None:
                raise RunError(f"A turn of task {rollout.task.id} has no token ids to train on.")
            sequence.ids.extend(turn.tokens.prompt_ids)
            start = len(sequence.ids)
            sequence.ids.extend(turn.tokens.sampled_ids)
            if id(turn) not in seen:
                seen.add(id(turn))
                sequence.trained.extend(range(start, len(sequence.ids)))
                sequence.logprobs.extend(turn.tokens.logprobs)
        yield sequence


@dataclass(frozen=True)
class Trunk:
    """A prefix that is computed once and held while the batches that continue it run."""

    ids: list[int]
    batches: list["Batch"]


Batch = list[TokenSequence] | Trunk


def plan_batches(sequences: list[TokenSequence], capacity: int) -> list[Batch]:
    """Micro-batches that each add at most `capacity` nodes to the trunks above them.

    A single sequence is never split, so one that is longer than `capacity` runs alone.
    """
    ordered = sorted(sequences, key=lambda sequence: sequence.inputs)
    shared = [0] + [common_length(a.inputs, b.inputs) for a, b in pairwise(ordered)]
    return _Planner(ordered, shared, capacity).plan(0, len(ordered), 0) if ordered else []


@dataclass
class _Planner:
    """Works on ranges of sorted sequences, in which every subtree is one range."""

    sequences: list[TokenSequence]
    shared: list[int]  # inputs that each has in common with the one before
    capacity: int

    def plan(self, low: int, high: int, held: int) -> list[Batch]:
        if self._fits(low, high, held):
            return [self.sequences[low:high]]
        fork = min(self.shared[low + 1 : high])
        if fork - held >= _MIN_TRUNK:
            return [Trunk(self.sequences[low].ids[:fork], self.plan(low, high, fork))]
        forks = [at for at in range(low + 1, high) if self.shared[at] == fork]
        cuts = [low]
        for at, following in pairwise([*forks, high]):
            if not self._fits(cuts[-1], following, held):
                cuts.append(at)
        return [batch for a, b in pairwise([*cuts, high]) for batch in self.plan(a, b, held)]

    def _fits(self, low: int, high: int, held: int) -> bool:
        inputs = sum(len(sequence.ids) - 1 for sequence in self.sequences[low:high])
        nodes = inputs - sum(self.shared[low + 1 : high]) - held
        return high - low == 1 or nodes <= self.capacity


def common_length(a: Series[int], b: Series[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))
