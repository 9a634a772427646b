"""Turn one sample's scores into numbers, with the task's own reducer and metrics."""
# mypy: disable-error-code="import-not-found, misc"

import math
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from inspect_ai import Task
from inspect_ai._eval.task.results import ScorerInfo, compute_eval_scores_for_views
from inspect_ai._eval.task.task import task_score_names
from inspect_ai._util.registry import registry_info, registry_params, registry_unqualified_name
from inspect_ai.log import EvalSample
from inspect_ai.scorer import SampleScore, value_to_float
from inspect_ai.scorer._reducer.registry import reducer_log_name
from inspect_ai.scorer._scorer import scorer_metrics, unique_scorer_name

from ...pipes import Problem

Json = dict[str, Any]

_MEANS = ("inspect_ai/accuracy", "inspect_ai/mean")
_SPREADS = ("stderr", "std", "var", "bootstrap_stderr", "ci")
_COUNTING = ("pass_at", "pass_k", "at_least")
_GRADES = ("C", "I", "P", "N")
_EXCUSES = ("grader_failed", "scoring_failed", "excluded")


class _View(NamedTuple):
    """One metric of a scorer, or of those keys of its dict that match a pattern."""

    scorer: str
    key: str | None
    metric: Any

    @property
    def is_mean(self) -> bool:
        return registry_info(self.metric).name in _MEANS

    @property
    def label(self) -> str:
        return str(registry_unqualified_name(self.metric))


class Rewards:
    """A part is named SCORER or SCORER.KEY. A metric that is not a mean adds /METRIC."""

    def __init__(self, task: Task, chosen: str | None) -> None:
        self.notes: list[str] = []
        self.scorers = list(task_score_names(task) or ())
        for scorer in task.scorer[len(self.scorers) :]:
            self.scorers.append(unique_scorer_name(scorer, self.scorers))
        declared = zip(self.scorers, map(scorer_metrics, task.scorer), strict=True)
        self._views = [view for name, metrics in declared for view in _views(name, metrics)]
        self._reducers = self._reducers_of(task)
        self.name = chosen or self._headline(task.headline_metric)
        wanted = f"{self.name.removeprefix('-')}/"
        if not wanted.startswith(tuple(f"{name}{end}" for name in self.scorers for end in "./")):
            raise Problem(f"It has no score {self.name!r}. {self._choices()}")

    def of(self, sample: EvalSample) -> Json:
        scores = sample.scores or {}
        found = {name: value for pair in scores.items() for name, value in _raw(*pair)}
        for view in reversed(self._views):  # so that a score's first mean is the one that stays
            if view.scorer in scores:
                found |= dict(self._measured(view, sample))
        wanted, sign = self.name.removeprefix("-"), -1 if self.name.startswith("-") else 1
        matches = (name for name in found if name == wanted or fnmatchcase(name, wanted))
        value = found.get(next(matches, ""), math.nan)
        mine = [s for name, s in scores.items() if wanted.startswith(name)]
        said = "; ".join(f"{s.value!r:.80} ({s.reason or s.explanation!s:.200})" for s in mine)
        return {
            "reward": sign * value if math.isfinite(value) else None,
            "parts": {name: part for name, part in found.items() if math.isfinite(part)},
            "reasons": {name: s.explanation for name, s in scores.items() if s.explanation},
            "unscored": f"There is no number for {wanted}. Its scorer gave {said or 'no score'}.",
            "excused": any(score.reason in _EXCUSES for score in mine),
            "unknown": wanted not in found and any(_is_scored(score.value) for score in mine),
        }

    def _measured(self, view: _View, sample: EvalSample) -> Iterator[tuple[str, float]]:
        score = sample.scores[view.scorer]
        plain = view.is_mean and view.key is None and not registry_params(view.metric)
        if plain and isinstance(score.value, dict | list):
            return  # Inspect would log a warning, and give every sample 0
        one = SampleScore(score=score, sample_id=sample.id, sample_metadata=sample.metadata)
        metrics = [view.metric] if view.key is None else {view.key: [view.metric]}
        info = ScorerInfo(view.scorer, metrics)
        with suppress(Exception):  # it may need several samples, and then is no part
            results, _ = compute_eval_scores_for_views(
                [one], metrics, view.scorer, info, self._reducers
            )
            for result in results:
                name = view.scorer if view.key is None else f"{view.scorer}.{result.name}"
                for metric in result.metrics.values():
                    item = f".{metric.name}" if metric.group else ""
                    full = name if view.is_mean else f"{name}/{view.label}{item}"
                    yield full, float(metric.value)

    def _headline(self, declared: Any) -> str:
        """Only for a mean do the samples' own numbers add up to Inspect's."""
        wanted = declared.model_dump(exclude_none=True) if declared else {}
        for view in self._views:
            key = wanted.get("score", view.key) if view.key else None
            own = {"scorer": view.scorer, "score": key or view.scorer}
            if any(wanted.get(field, value) != value for field, value in own.items()):
                continue
            if view.key and not fnmatchcase(str(key), view.key):
                continue
            if wanted.get("metric", view.label) != view.label:
                continue
            if view.is_mean:
                return view.scorer if key is None else f"{view.scorer}.{key}"
            raise Problem(
                f"Its headline metric, {view.label}, may not be a mean over samples, as a run's "
                f"reward is. {self._choices()}"
            )
        raise Problem(f"It has no headline metric that is a mean. {self._choices()}")

    def _choices(self) -> str:
        names = dict.fromkeys(name for name in self.scorers)
        for view in self._views:
            if view.key is not None:
                names.pop(view.scorer, None)
            name = view.scorer if view.key is None else f"{view.scorer}.{view.key}"
            names |= dict.fromkeys([name] if view.is_mean else [name, f"{name}/{view.label}"])
        return f"Choose each sample's reward with --arg reward=NAME, from: {', '.join(names)}."

    def _reducers_of(self, task: Task) -> list[Any] | None:
        """The headline's reducer. None is Inspect's default, the mean."""
        wanted = task.headline_metric and task.headline_metric.reducer
        named = {reducer_log_name(each): each for each in task.epochs_reducer or ()}
        name = wanted if wanted in named else next(iter(named), "mean")
        if (epochs := task.epochs or 1) > 1:
            if name not in ("mean", "pass_at_1"):
                raise Problem(
                    f"It reduces {epochs} epochs of each sample by {name}, and a run takes the "
                    "mean. To score each rollout on its own, pass --arg eval.epochs=1."
                )
            self.notes.append(f"Inspect runs each sample {epochs} times: --samples {epochs}.")
        if task.epochs_reducer == []:
            return []
        needs_several = name.startswith(_COUNTING) and not name.endswith("_1")
        return [named[name]] if name in named and not needs_several else None


def _views(scorer: str, metrics: Any) -> Iterator[_View]:
    """In the order of Inspect's results."""
    listed = metrics if isinstance(metrics, list) else [metrics]
    groups = [{None: [m for m in listed if not isinstance(m, dict)]}]
    for group in groups + [m for m in listed if isinstance(m, dict)]:
        views = (_View(scorer, key, metric) for key, some in group.items() for metric in some)
        yield from (view for view in views if view.label not in _SPREADS)


def _raw(scorer: str, score: Any) -> Iterator[tuple[str, float]]:
    """Inspect would turn a label that it does not know into 0."""
    value = score.value
    items = dict(enumerate(value)) if isinstance(value, list) else value
    named = {f"{scorer}.{k}": v for k, v in items.items()} if isinstance(items, dict) else {}
    for name, item in (named or {scorer: value}).items():
        if item in _GRADES or str(item).lower() in ("yes", "no", "true", "false"):
            yield name, value_to_float()(item)
        else:
            with suppress(TypeError, ValueError):
                yield name, float(item)


def _is_scored(value: Any) -> bool:
    return not (isinstance(value, float) and math.isnan(value))
