"""A training run's measures as charts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from pentagym.analysis.comparing.page import round_ticks
from pentagym.viewer.facts import dig, held_out
from pentagym.viewer.folders import Run
from pentagym.viewer.showing import is_number, number, share

HELD_OUT = "held-out reward"

_MOST_POINTS = 300
_MAIN = {
    "reward": ("Reward", "Mean over the step's training samples."),
    HELD_OUT: ("Held-out reward", "Greedy, on tasks that are never trained on."),
    "useful_groups": ("Useful groups", "Tasks whose samples differed. Only these teach."),
    "entropy": ("Entropy", "How varied the samples are. Near 0, it stops exploring."),
    "logprob_gap": ("Logprob gap", "Sampler against trainer. Up to 0.1 can be rounding."),
    "seconds": ("Step time", "In seconds."),
}
_SFT = {
    "loss": ("Loss", "On the step's demonstrated replies."),
    "gradient_norm": ("Gradient norm", "Before clipping."),
    "seconds": _MAIN["seconds"],
}
_RETIRING = {
    "reward": ("Reward", "Solved tasks are retired, so it may fall as the model learns."),
    "retired": ("Retired tasks", "Solved by every sample, so no longer drawn."),
}
_SHARES = {"useful_groups", "stale_tokens", "truncated_tokens"}
_COUNTS = {"retired", "failed", "groups", "staleness", "stale_groups"}

Point = tuple[int, float]


@dataclass(frozen=True)
class Curve:
    key: str
    title: str
    caption: str
    points: list[Point]
    last: float | None
    steps: list[int]
    """The ticks along the bottom."""
    ticks: list[float]
    each: int
    """How many steps a point is the mean of."""

    def x(self, step: int) -> float:
        return round(100 * step / self.steps[-1], 2)

    def y(self, value: float) -> float:
        return round(100 * (self.ticks[-1] - value) / (self.ticks[-1] - self.ticks[0]), 2)

    def label(self, value: float) -> str:
        return share(value) if self.key in _SHARES else number(value)

    def readout(self) -> list[tuple[float, float, int, str]]:
        return [(self.x(n), self.y(value), n, self.label(value)) for n, value in self.points]


def curves(run: Run) -> tuple[list[Curve], list[Curve]]:
    """The main ones, even if they have no point yet, and every other number that was logged."""
    if run.kind not in ("train", "sft"):
        return [], []
    series: dict[str, list[Point]] = defaultdict(list)
    for row in run.metrics:
        for key, value in _numbers(row):
            series[key].append((row["step"], value))
    series[HELD_OUT] = held_out(run)
    end = max([1, *(points[-1][0] for points in series.values() if points)])
    steps = [round(tick) for tick in round_ticks(0, max(end, 4), 4)]
    main = _SFT if run.kind == "sft" else _training_words(run, series)
    rest = {k: (k.replace("_", " "), "") for k, found in series.items() if found and k not in main}
    first, second = (
        [_curve(key, *words, series[key], steps) for key, words in group.items()]
        for group in (main, rest)
    )
    return first, second


def _training_words(run: Run, series: dict[str, list[Point]]) -> dict[str, tuple[str, str]]:
    """The title and the caption of each main curve."""
    words = _MAIN | (_RETIRING if any(count for _, count in series["retired"]) else {})
    if run.settings.get("eval_tasks_digest") or series[HELD_OUT]:
        return words
    distilled = run.holder and run.holder.kind == "distill"
    why = "Distilling evaluates each stage at its end." if distilled else "It has no eval_tasks."
    return words | {HELD_OUT: (words[HELD_OUT][0], why)}


def _numbers(row: dict[str, object]) -> Iterator[tuple[str, float]]:
    named = {key: value for key, value in row.items() if key != "step"}
    if isinstance(parts := row.get("parts"), dict):
        named |= {f"part: {name}": value for name, value in parts.items()}
    if isinstance(mixed := row.get("environments"), dict):
        named |= {f"reward: {name}": dig(part, "mean_reward") for name, part in mixed.items()}
    return ((key, value) for key, value in named.items() if is_number(value))


def _curve(key: str, title: str, caption: str, points: list[Point], steps: list[int]) -> Curve:
    each = max(1, -(-len(points) // _MOST_POINTS))
    runs = (points[at : at + each] for at in range(0, len(points), each))
    shown = [(part[-1][0], fmean(value for _, value in part)) for part in runs]
    values = [0.0, *(value for _, value in shown)]
    is_share = key in _SHARES or (key in ("reward", HELD_OUT) and max(values) > 0.25)
    high = max(*values, is_share) or (0 if min(values) else 1)
    ticks = round_ticks(min(values), max(high, 4) if key in _COUNTS else high, 4)
    return Curve(key, title, caption, shown, points[-1][1] if points else None, steps, ticks, each)
