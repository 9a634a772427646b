"""Split a step's sequences into micro-batches, or among processes, keeping prefixes together.

In sorted order every subtree is one range, and a sequence shares most with its neighbour.
"""

import sys
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from pentagym.trainer.sequences import TokenSequence, common_length, input_tokens

# A shorter shared prefix is cheaper to compute again than to give a pass of its own.
_MIN_PREFIX = 48


@dataclass(frozen=True)
class SharedPrefix:
    """A prefix that is computed once and held while the batches that continue it run."""

    ids: list[int]
    batches: list["Batch"]
    recomputed: bool = False
    """Only its KV cache is held. For its backward pass it is computed again, a part at a time."""

    def sequences(self) -> Iterator[TokenSequence]:
        for batch in self.batches:
            yield from batch.sequences() if isinstance(batch, SharedPrefix) else batch

    def most_nodes(self) -> int:
        """The size of the largest tree among its micro-batches, prefixes included."""
        return max(
            each.most_nodes()
            if isinstance(each, SharedPrefix)
            else input_tokens(each) - sum(_tree_order(each)[1])
            for each in self.batches
        )


Batch = list[TokenSequence] | SharedPrefix


def plan_batches(
    sequences: list[TokenSequence], capacity: int, longest: int = sys.maxsize
) -> list[Batch]:
    """Micro-batches that each hold at most `capacity` nodes, with the shared prefixes above them.

    A prefix counts for at most half of that, or a long one would leave batches too small to be
    fast. A sequence that is longer runs alone, and only its last `longest` tokens are held.
    """
    planner = _Planner(*_tree_order(sequences), capacity, longest)
    return planner.plan(0, len(sequences), 0, 0) if sequences else []


def padded_batches(sequences: list[TokenSequence], capacity: int) -> Iterator[list[TokenSequence]]:
    """For a model that cannot use the tree. Each batch has its longest sequence first."""
    rest = _longest_first(sequences)
    while rest:
        count = max(1, capacity // len(rest[0].inputs))
        yield rest[:count]
        rest = rest[count:]


def logit_batches(sequences: list[TokenSequence], capacity: int) -> list[list[TokenSequence]]:
    """Parts of at most `capacity` trained tokens. A sequence with more is alone."""
    parts: list[list[TokenSequence]] = []
    room = 0
    for sequence in sequences:
        if not parts or len(sequence.trained) > room:
            parts.append([])
            room = capacity
        parts[-1].append(sequence)
        room -= len(sequence.trained)
    return parts


def pack(sequences: list[TokenSequence], capacity: int, on_tree: bool) -> list[list[TokenSequence]]:
    """Parts that each compute at most `capacity` tokens in one pass. A longer sequence is alone."""
    return _Cutter(sequences, on_tree, padded=not on_tree).cut(capacity)


def balance(sequences: list[TokenSequence], count: int, on_tree: bool) -> list[list[TokenSequence]]:
    """Exactly `count` parts, perhaps empty, whose largest computes as few tokens as cuts allow."""
    cutter = _Cutter(sequences, on_tree, padded=False)
    limits = range(sum(len(sequence.ids) for sequence in sequences) + 1)
    parts = cutter.cut(bisect_left(limits, True, key=lambda n: len(cutter.cut(n)) <= count))
    return parts + [[] for _ in range(count - len(parts))]


class _Cutter:
    def __init__(self, sequences: list[TokenSequence], on_tree: bool, padded: bool) -> None:
        self._padded = padded
        if on_tree:
            self._ordered, self._shared = _tree_order(sequences)
        else:
            self._ordered, self._shared = _longest_first(sequences), [0] * len(sequences)

    def cut(self, limit: int) -> list[list[TokenSequence]]:
        parts: list[list[TokenSequence]] = []
        cost = 0
        for sequence, shared in zip(self._ordered, self._shared, strict=False):
            widest = parts[-1][0] if self._padded and parts else sequence
            cost += len(widest.ids) - 1 - shared
            if not parts or cost > limit:
                parts.append([])
                cost = len(sequence.ids) - 1
            parts[-1].append(sequence)
        return parts


@dataclass
class _Planner:
    sequences: list[TokenSequence]
    shared: list[int]
    capacity: int
    longest: int

    def plan(self, low: int, high: int, done: int, held: int) -> list[Batch]:
        """The first `done` tokens are computed, and `held` of those keep their activations."""
        sequences = self.sequences[low:high]
        excess = max(len(s.ids) for s in sequences) - 1 - done + held - self.longest
        if len(sequences) == 1 and excess > 0:
            return [SharedPrefix(sequences[0].ids[: done + excess], [sequences], recomputed=True)]
        if self._fits(low, high, done, held):
            return [sequences]
        fork = min(self.shared[low + 1 : high])
        if fork - done >= _MIN_PREFIX:
            batches = self.plan(low, high, fork, held if excess > 0 else held + fork - done)
            return [SharedPrefix(sequences[0].ids[:fork], batches, recomputed=excess > 0)]
        forks = [at for at in range(low + 1, high) if self.shared[at] == fork]
        cuts = [low]
        for at, following in pairwise([*forks, high]):
            if not self._fits(cuts[-1], following, done, held):
                cuts.append(at)
        return [each for a, b in pairwise([*cuts, high]) for each in self.plan(a, b, done, held)]

    def _fits(self, low: int, high: int, done: int, held: int) -> bool:
        nodes = input_tokens(self.sequences[low:high]) - sum(self.shared[low + 1 : high]) - done
        return high - low == 1 or nodes + min(held, self.capacity // 2) <= self.capacity


def _tree_order(sequences: list[TokenSequence]) -> tuple[list[TokenSequence], list[int]]:
    """The sequences sorted, and how many inputs each has in common with the one before."""
    ordered = sorted(sequences, key=lambda sequence: sequence.inputs)
    return ordered, [0] + [common_length(a.inputs, b.inputs) for a, b in pairwise(ordered)]


def _longest_first(sequences: list[TokenSequence]) -> list[TokenSequence]:
    return sorted(sequences, key=lambda sequence: -len(sequence.ids))
