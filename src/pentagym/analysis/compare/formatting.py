"""Numbers and names as a reader sees them, the same in the terminal and on the page."""

import math
from dataclasses import dataclass

from pentagym.analysis.compare.results import AGREEMENT, Measure
from pentagym.runs.statistics import Interval

UNKNOWN = "-"


@dataclass(frozen=True)
class Figures:
    """Rewards of 0 or 1 are shown as percentages, and their differences as points."""

    measure: Measure

    @property
    def shares(self) -> bool:
        return self.measure != "mean reward"

    @property
    def unit(self) -> str:
        return "turn" if self.measure == AGREEMENT else "task"

    @property
    def compared(self) -> str:
        """What the margin applies to."""
        return "conversation" if self.measure == AGREEMENT else "task"

    @property
    def points(self) -> str:
        return " points" if self.shares else ""

    def value(self, value: float | None) -> str:
        if value is None:
            return UNKNOWN
        return f"{value:.1%}" if self.shares else f"{value:.3f}"

    def values(self, interval: Interval | None) -> str:
        return " to ".join(map(self.value, interval)) if interval else UNKNOWN

    def difference(self, value: float | None) -> str:
        if value is None:
            return UNKNOWN
        return f"{value * 100:+z.1f}" if self.shares else f"{value:+z.3f}"

    def difference_range(self, interval: Interval | None) -> str:
        return " to ".join(map(self.difference, interval)) if interval else UNKNOWN

    def margin(self, margin: float) -> str:
        return counted(margin * 100, "point") if self.shares else f"{margin:g}"


def counted(count: float, noun: str) -> str:
    number = f"{count:,}" if isinstance(count, int) else f"{count:g}"
    return f"{number} {noun}{'' if number == '1' else 's'}"


def money(amount: float | None) -> str:
    """Three significant digits, in whatever currency the prices were."""
    if amount is None:
        return UNKNOWN
    return f"{amount:,.{max(2, 2 - math.floor(math.log10(abs(amount) or 1)))}f}"


def printable(text: str) -> str:
    """Escape control and direction characters, so that text cannot alter its own display."""
    return "".join(c if c.isprintable() or c == "\n" else _escaped(c) for c in text)


def _escaped(character: str) -> str:
    return " " if character.isspace() else ascii(character)[1:-1]
