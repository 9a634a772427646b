"""Progress for work that is one plain loop."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from pentagym.rollout.progress import Progress

T = TypeVar("T")


def counting(items: Iterable[T], label: str, total: int, unit: str) -> Iterator[T]:
    """The same items. Each counts as done when the next is asked for."""
    with Progress(label, total, lambda: unit) as progress:
        for item in items:
            yield item
            progress.advance()
