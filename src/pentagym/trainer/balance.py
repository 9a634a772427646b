"""Cut a step's sequences into parts of like cost, keeping those that share a prefix together."""

from bisect import bisect_left
from itertools import pairwise

from pentagym.trainer.sequences import Sequence, common_length


def pack(sequences: list[Sequence], capacity: int, on_tree: bool) -> list[list[Sequence]]:
    """Parts that each compute at most `capacity` tokens in one pass. A longer sequence is alone."""
    return _Cutter(sequences, on_tree, padded=not on_tree).cut(capacity)


def balance(sequences: list[Sequence], count: int, on_tree: bool) -> list[list[Sequence]]:
    """Exactly `count` parts, perhaps empty, whose largest computes as few tokens as cuts allow."""
    cutter = _Cutter(sequences, on_tree, padded=False)
    limits = range(sum(len(sequence.ids) for sequence in sequences) + 1)
    parts = cutter.cut(bisect_left(limits, True, key=lambda n: len(cutter.cut(n)) <= count))
    return parts + [[] for _ in range(count - len(parts))]


class _Cutter:
    """In sorted order every subtree is one run, and a sequence shares most with its neighbour."""

    def __init__(self, sequences: list[Sequence], on_tree: bool, padded: bool) -> None:
        self._padded = padded
        if on_tree:
            self._ordered = sorted(sequences, key=lambda sequence: sequence.inputs)
            pairs = pairwise(sequence.inputs for sequence in self._ordered)
            self._shared = [0] + [common_length(*pair) for pair in pairs]
        else:
            self._ordered = sorted(sequences, key=lambda sequence: -len(sequence.ids))
            self._shared = [0] * len(sequences)

    def cut(self, limit: int) -> list[list[Sequence]]:
        parts: list[list[Sequence]] = []
        cost = 0
        for sequence, shared in zip(self._ordered, self._shared, strict=False):
            widest = parts[-1][0] if self._padded and parts else sequence
            cost += len(widest.ids) - 1 - shared
            if not parts or cost > limit:
                parts.append([])
                cost = len(sequence.ids) - 1
            parts[-1].append(sequence)
        return parts
