"""The caveats that go with a comparison's figures, and the candidate's relative cost."""

from collections.abc import Iterable, Iterator, Mapping

from pentagym.analysis.compare.arms import Arm, Outcomes, Paired
from pentagym.analysis.compare.formatting import Figures, counted, money
from pentagym.analysis.compare.results import AGREEMENT, CallTypeResult, Measure, Result
from pentagym.runs.cost.prices import GIVEN, LOGGED, Prices
from pentagym.runs.statistics import Interval


def caveats(
    measure: Measure, paired: Paired, results: list[Result], arms: Mapping[str, Arm]
) -> Iterator[str]:
    show, tasks = Figures(measure), paired.tasks.values()
    if all(task.turn and task.turn.tools and not task.turn.has_text_turns for task in tasks):
        yield (
            "Only turns with a tool call were scored. Nothing here shows whether a model replies "
            "with text when it should, or what it says."
        )
    if measure != AGREEMENT and any(task.turn for task in tasks):
        yield "The tasks include single logged turns, whose reward is not task success."
    if len(shares := sorted({task.share for task in tasks})) > 1:
        weights = ", ".join(f"{share.name} {share.weight:g}" for share in shares)
        yield f"The means and differences follow the mixture's weights: {weights}."
    if paired.changed:
        yield (
            f"Not paired: {counted(paired.changed, show.unit)} with the same id in each run, but "
            "another prompt, answer or data."
        )
    yield from _out_of_context(results, show)
    yield from _cut_off(paired)
    if unlogged := sum(bool(task.turn and task.turn.from_history) for task in tasks):
        yield (
            f"The cost of every run leaves out {counted(unlogged, 'turn')} known only from a later "
            "call's history, for which the logs have no tokens or cost."
        )
    for result in results:
        yield from _coverage_notes(result, show, len(tasks))
        yield from _cost_notes(
            result, arms[result.name].prices or Prices(), paired.arms[result.name]
        )
    if currency(results) == "USD" and any((r.prices or "").startswith(GIVEN) for r in results):
        yield "Logged and listed costs are in USD, so the given prices are taken to be too."


def call_type_notes(shown: list[CallTypeResult], total: int) -> Iterator[str]:
    if total > len(shown):
        rest = counted(total - len(shown), "rarer call type")
        yield f"Only the overall verdict covers the {rest} that the table leaves out."


def cost_per_rollout(result: Result) -> Interval | None:
    """The lowest and highest. Outages add to the cost and not to the count."""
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


def money_range(ends: Interval | None) -> str:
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


def _cost_notes(result: Result, prices: Prices, outcomes: Outcomes) -> Iterator[str]:
    if result.cost_range:
        yield (
            f"The cost of {result.name} is a range, as the price of its cached tokens is unknown. "
            "Give it as a third price: IN,OUT,CACHED."
        )
    elif result.cost is None and prices.price_per_hour is not None:
        yield f"{result.name} has no cost: only `pentagym eval` records how long a run took."
    elif result.cost is None and result.scored and prices.price_in is not None:
        yield f"{result.name} has no cost: not every model call has a token count."
    elif result.cost is None and any(t.cost and t.cost.sources for t in outcomes.values()):
        yield f"{result.name} has no cost: only some model calls have a token count and a price."


def _coverage_notes(result: Result, show: Figures, total: int) -> Iterator[str]:
    name = result.name
    if result.tasks_left_out and not result.by_definition:
        left = counted(result.tasks_left_out, show.unit)
        yield f"Left out of {name}: {left} that another run lacks."
    if result.tasks < total:
        yield (
            f"{name} has a score on {result.tasks:,} of the {total:,} {show.unit}s, so its mean is "
            f"over other {show.unit}s than the rest. Its paired difference is the fair figure."
        )


def _cut_off(paired: Paired) -> Iterator[str]:
    """A low --max-tokens would pass for a weak model."""
    counts = {
        name: sum(each.cut_off for task in arm.values() for each in task.scored)
        for name, arm in paired.arms.items()
    }
    if cut := [f"{count:,} of {name}" for name, count in counts.items() if count]:
        yield f"Rollouts that were cut off at the token limit stay in the means: {', '.join(cut)}."


def _out_of_context(results: list[Result], show: Figures) -> Iterator[str]:
    if affected := [result for result in results if result.out_of_context]:
        rest = (
            f"{result.name} has "
            + ("no score" if result.mean_in_context is None else show.value(result.mean_in_context))
            for result in affected
        )
        yield (
            "Rollouts that ran out of context are counted in a column of their own, and stay in "
            f"the means. Without them, {'; '.join(rest)}."
        )
