"""What the candidate costs beside the baseline."""

from collections.abc import Iterable

from pentagym.analysis.comparing.figures import Figures, money
from pentagym.analysis.comparing.results import AGREEMENT, Interval, Result
from pentagym.rollout.prices import GIVEN, LOGGED


def cost_per_rollout(result: Result) -> Interval | None:
    """The least and the most. Outages add to the cost and not to the count."""
    ends = result.cost_range if result.cost is None else (result.cost, result.cost)
    count = result.costed
    return (ends[0] / count, ends[1] / count) if ends and count else None


def cost_ratios(baseline: Result, candidate: Result) -> Interval | None:
    old, new = cost_per_rollout(baseline), cost_per_rollout(candidate)
    return (new[0] / old[1], new[1] / old[0]) if old and new and old[0] else None


def currency(results: Iterable[Result]) -> str | None:
    """Logs and the price list are in US dollars."""
    given = {r.prices.startswith(GIVEN) and LOGGED not in r.prices for r in results if r.prices}
    if given == {True}:
        return "the currency of the given prices"
    return "USD" if given else None


def amounts(ends: Interval | None) -> str:
    return " to ".join(dict.fromkeys(map(money, ends or [None])))


def costs_text(show: Figures, baseline: Result, candidate: Result) -> str:
    sentences = []
    if ratios := cost_ratios(baseline, candidate):
        times = " to ".join(dict.fromkeys(f"{ratio:.3g}" for ratio in ratios))
        sentences.append(f"Per {show.unit}, it costs {times} times as much.")
    new, old = candidate.cost_per_success, baseline.cost_per_success
    if new is not None and old is not None:
        success = "An agreeing turn" if show.measure == AGREEMENT else "A success"
        unit = " USD" if currency([baseline, candidate]) == "USD" else ""
        sentences.append(f"{success} costs {money(new)}, against {money(old)}{unit}.")
    return " ".join(sentences)
