"""The last stage of `distill`: certify a hand-over for the kept model, and store its policy."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from pentagym.core import defaults
from pentagym.core.settings import DistillOptions
from pentagym.core.template_args import template_args_text
from pentagym.distill.handover.calibration import (
    Trial,
    calibrate,
    has_unaudited_calls,
    read_trials,
    uncalibrated_policy,
    withdraw_refuted,
)
from pentagym.distill.handover.policy import Policy
from pentagym.distill.handover.result import Expenses, Handover, measure, shortfall_of
from pentagym.distill.stages import Stages
from pentagym.models.open import describe_model
from pentagym.models.pretrained import local_name
from pentagym.replay.turns import count_turns
from pentagym.runs.cost.prices import Prices
from pentagym.runs.cost.spend import measured_seconds
from pentagym.runs.curation import Curated
from pentagym.runs.index import read_run
from pentagym.runs.logs.targets import DISTILLED
from pentagym.runs.summary import Summary

_UNAUDITED = (
    "A hand-over ran without audits for some of these logs, so nothing says how its calls "
    "should have been answered. Record with --audit above 0, or with --shadow."
)
_ALL_TRAINED = (
    "The model was trained with none of these logs set aside for calibration. For a hand-over, "
    "run `distill` from the base model, with another --out."
)
_NONE_SET_ASIDE = (
    "At the margin that this run began with, the logs were too few to set any aside for "
    "calibration. At this margin they seem enough: run `distill` with another --out."
)
_INFERRED = (
    "The logs have no tool schemas, so the model was trained on inferred ones. The router defers "
    "a request whose tools differ from those: run `distill` with --tools."
)


def hand_over(
    stages: Stages,
    model: str,
    runs: tuple[Summary | None, Summary],
    options: DistillOptions,
    prices: tuple[Prices, Prices],
    earlier: Policy | None,
) -> Handover:
    """`runs` are the model's on the calibration and test sides. `earlier` is its predecessor's."""
    curated, (calibrated, tested) = stages.splits.curated, runs
    own = model == str(stages.run.path / "model")
    described = describe_model(model) | {"model": "model" if own else local_name(model)}
    if arguments := template_args_text(stages.settings.sft.template_args):
        described["template_args"] = arguments
    if size := stages.settings.sft.image_size:
        described["image_size"] = str(size)
    max_tokens = stages.plan.sizes.max_tokens or defaults.LOCAL_MAX_TOKENS
    policy = uncalibrated_policy(curated, described, max_tokens, options.margin, earlier)
    policy.judged, policy.always_defer = stages.splits.by_turn.judged, deferred_tools(options)
    policy.contacts_masked = bool(read_run(curated.run).settings.get("mask_contacts"))
    unaudited = has_unaudited_calls(curated)
    trials = calibrate(policy, calibrated.out) if calibrated and not unaudited else []
    checked = read_trials(policy, tested.out)
    refuted = withdraw_refuted(policy, checked)
    policy.save(stages.run.path)

    shortfall: tuple[int | None, bool] = None, False
    all_trained = curated.hold_out.min_calibration is None
    if not (policy.thresholds or refuted or unaudited or all_trained):
        shortfall = shortfall_of(policy, trials or checked, curated.tasks, curated.counts.total())
    if enough := shortfall[0] == 0 and not calibrated:
        shortfall = None, shortfall[1]
    # The test side is evaluated in rounds, and its summary has only the last one's time.
    seconds = measured_seconds(Path(tested.out), read_run(Path(tested.out)))
    expenses = Expenses(
        *prices,
        seconds_per_call=seconds and seconds / max(1, len(checked)),
        small_seconds=stages.latency(model) if policy.thresholds else None,
        logged_seconds=_logged_seconds(curated),
    )
    notes = [
        *[_UNAUDITED] * unaudited,
        *[_ALL_TRAINED] * all_trained,
        *[_NONE_SET_ASIDE] * (enough and not curated.counts["calibration"]),
        *(_left_out(curated, checked) if policy.thresholds else ()),
        *_notes(stages, policy.always_defer),
    ]
    return measure(policy, checked, refuted, expenses, shortfall, notes)


def deferred_tools(options: DistillOptions) -> list[str]:
    given = options.always_defer or ()
    return [given] if isinstance(given, str) else sorted(given)


def _logged_seconds(curated: Curated) -> float | None:
    """The logged model's mean, on the calls that are tested."""
    times = [
        (turn.seconds, turn.weight)
        for rollout in curated.conversations("test")
        for turn, objection in zip(rollout.turns, curated.objections(rollout), strict=True)
        if turn.seconds and not objection
    ]
    return fmean([seconds for seconds, _ in times], [w for _, w in times]) if times else None


def _left_out(curated: Curated, checked: Sequence[Trial]) -> Iterator[str]:
    """The traffic that the figures say nothing of. Audits stand for a small model's replies."""
    if chosen := curated.curation.call_type:
        yield f"These figures are of the calls of type {chosen} alone. The others are deferred."
    if checked and (untested := checked[0].logged.untested):
        parts = [f"{n:,} turns ({why})" for why, n in untested.left_out.items() if why != DISTILLED]
        parts += [f"{untested.failures:,} failed conversations"] * bool(untested.failures)
        if parts:
            yield (
                f"Beside {untested.turns:,} usable turns, the test side has {', '.join(parts)}. "
                "Neither the figures nor the guarantee cover calls like those."
            )


def _notes(stages: Stages, always_defer: Sequence[str]) -> Iterator[str]:
    curated, used = stages.splits.curated, stages.plan.sizes.calibration_tasks
    if any(rollout.inferred_tools for rollout in curated.conversations("test")):
        yield _INFERRED
    if used < (there := count_turns(curated).tasks["calibration"]):
        yield (
            f"The plan had time for {used:,} of the {there:,} calibration turns. A new run with a "
            "larger --max-minutes may certify more."
        )
    if always_defer:
        yield f"Always deferred: {', '.join(always_defer)}."
