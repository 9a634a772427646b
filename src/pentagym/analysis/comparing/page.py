"""A comparison as one HTML file, with no script and nothing to fetch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

from pentagym.analysis.comparing.figures import printable
from pentagym.analysis.comparing.results import Comparison, Interval
from pentagym.analysis.comparing.tables import Wording
from pentagym.core import secrets

_MOST_TICKS = 6


class Mark(NamedTuple):
    name: str
    value: float | None
    interval: Interval | None
    bounds: Interval | None = None


@dataclass(frozen=True)
class Chart:
    """A row for each mark, on one horizontal axis."""

    marks: list[Mark]
    ticks: dict[float, str]

    def x(self, value: float) -> str:
        low, high = min(self.ticks), max(self.ticks)
        return f"{(value - low) / (high - low):.2%}"


def as_html(comparison: Comparison) -> str:
    import jinja2

    words = Wording(comparison)
    scale, percent = (100, "%") if words.show.shares else (1, "")
    means = [Mark(r.name, r.mean, r.interval) for r in comparison.results]
    gaps = [Mark(d.name, d.mean, d.interval, d.bounds) for d in comparison.differences]
    engine = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_cleaned,
    )
    source = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    return engine.from_string(source).render(
        found=comparison,
        words=words,
        means=_chart(means, (0, 1), lambda tick: f"{tick * scale:g}{percent}"),
        gaps=_chart(gaps, (-comparison.margin, 0.01), lambda t: f"{t * scale:+g}" if t else "0"),
    )


def _chart(marks: list[Mark], shown: Interval, label: Callable[[float], str]) -> Chart:
    values = [*shown]
    for mark in marks:
        values += [mark.value or 0.0, *(mark.interval or ()), *(mark.bounds or ())]
    ticks = round_ticks(min(values), max(values), _MOST_TICKS)
    return Chart(marks, {tick: label(tick) for tick in ticks})


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers that span the range, in about `most` equal steps or fewer."""
    rough = (high - low) / most
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    steps = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return [n * step for n in steps]


def _cleaned(value: object) -> object:
    """Markup is a subclass of str, and is what our own macros return."""
    return printable(secrets.redact_text(value)) if type(value) is str else value
