"""The plan: what `distill` will do, how long that takes here, and what the logs can prove."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from pentagym.analysis.compare.arms import outcome_of, units_of
from pentagym.analysis.compare.formatting import counted
from pentagym.core.errors import InputError
from pentagym.distill.candidates import Candidate
from pentagym.distill.estimates.sizing import PLANNED_SHARE, Available, Estimator
from pentagym.distill.estimates.speed import of_a_service
from pentagym.distill.estimates.workload import read_workload
from pentagym.distill.settings import DistillSettings, Sizes
from pentagym.distill.splits import Splits
from pentagym.models.open import open_model
from pentagym.models.pretrained import local_name
from pentagym.models.protocols import ChatModel
from pentagym.models.templates.renderer import Renderer
from pentagym.models.thinking import default_limit, how_to_stop_thinking, thinks
from pentagym.models.tinker.folder import read_weights
from pentagym.models.token_model import TokenModel
from pentagym.replay.environment import check_judge
from pentagym.replay.probes import PROBE_CALLS
from pentagym.replay.turns import count_turns, has_prose
from pentagym.runs.curation import Side
from pentagym.runs.index import read_rollouts
from pentagym.runs.logs import call_types
from pentagym.runs.statistics import best_bound, groups_needed
from pentagym.system.progress import waiting
from pentagym.trainer.drop_system import dropping, shared_system

_PREPARING, _CANDIDATES = "preparing", "Candidates"

_MEMORY_SHARE = 0.8
_SHORTEST_CONTEXT = 1024
_JUDGED_AT_ONCE = 16
_LONG_SYSTEM_PROMPT = 200  # tokens


@dataclass(frozen=True)
class Plan:
    minutes: float
    """The estimate for the whole command."""
    gigabytes: float
    """Peak memory."""
    max_minutes: float
    stages: dict[str, float]
    """Minutes, by stage."""
    base_minutes: float
    """The part of validation that is the base model's, which runs first."""
    sizes: Sizes
    judge_calls: int
    """An upper bound."""
    independent_tasks: int
    """Independent test tasks, among those that are evaluated."""
    best_margin: float
    """The smallest margin that a flawless model could be shown to be within."""
    rows: dict[str, str]
    """The plan as text, by heading."""
    timed: bool = True
    """Whether the minutes were measured here and cover all of the run."""
    billable: dict[str, float | None] | None = None
    """On a service: the `prefill`, `sampled` and `trained` tokens, and their `cost`."""

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Plan":
        return replace(cls(**stored), sizes=Sizes(**stored["sizes"]))

    def trying(self, candidates: Mapping[str, Candidate]) -> "Plan":
        """With these candidates in place of any earlier ones."""
        rows = {name: text for name, text in self.rows.items() if name != _CANDIDATES}
        if not candidates:
            return replace(self, rows=rows)
        lines = [
            f"{name}{f', at {url}' if (url := each.model.describe().get('base_url')) else ''}"
            for name, each in candidates.items()
        ]
        lines.append(
            f"Each gets {counted(self.sizes.validation_tasks, 'validation task')}, and only a "
            f"chosen one the {counted(self.sizes.test_tasks, 'test task')}. The plan leaves out "
            "their time and cost."
        )
        return replace(self, rows=rows | {_CANDIDATES: "\n".join(lines)}, timed=False)

    def text(self) -> str:
        width = max(map(len, self.rows)) + 2
        indented = {
            name: text.replace("\n", "\n" + " " * width) for name, text in self.rows.items()
        }
        return "\n".join(f"{name:{width}}{text}" for name, text in indented.items())


@dataclass(frozen=True)
class Budget:
    max_minutes: float
    started: float
    """On the monotonic clock."""

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started


def make_plan(
    splits: Splits,
    model: str,
    settings: DistillSettings,
    judge: ChatModel | None,
    budget: Budget,
    margin: float,
) -> Plan:
    estimate = _assume if settings.sft.remote else _measure
    dropped = shared_system(splits.curated) if settings.sft.drop_system else None
    estimator, student = estimate(splits, model, settings, judge, dropped)
    spent = budget.spent
    sizes = estimator.fit(60 * budget.max_minutes * PLANNED_SHARE - spent)
    stages = {name: s / 60 for name, s in ({_PREPARING: spent} | estimator.stages(sizes)).items()}
    tested = splits.limited(sizes)
    groups = _group_sizes(tested)
    plan = Plan(
        minutes=sum(stages.values()),
        gigabytes=estimator.peak_bytes(sizes) / 1e9,
        max_minutes=budget.max_minutes,
        stages=stages,
        base_minutes=estimator.base_validation(sizes) / 60,
        sizes=sizes,
        judge_calls=PROBE_CALLS + estimator.judge_calls(sizes) if judge else 0,
        independent_tasks=len(groups),
        best_margin=best_bound(groups, by_definition=not splits.whole),
        rows={},
        timed=not settings.sft.remote,
    )
    resources = {
        "Memory": f"about {plan.gigabytes:.1f} GB, of {estimator.speed.machine_bytes / 1e9:.0f}"
    }
    if settings.sft.remote:
        tokens, price = estimator.billable(sizes), settings.sft.backend_price
        plan = replace(plan, billable=asdict(tokens) | {"cost": tokens.cost(price)})
        resources = {"Billable": f"about {tokens.text(price)}"}
    rows = {
        "Call types": "\n".join(_call_types(splits)),
        "Data": "\n".join([*_data(splits), *_left_out(splits, estimator)]),
        **_thinking_row(student),
        **_system_row(splits, student.renderer, estimator, sizes),
        **_stage_rows(plan, estimator),
        "Judge calls": f"at most {plan.judge_calls:,}" if judge else "none",
        **resources,
        "Time": _time(plan),
        "More time": "\n".join(_more_time(plan, estimator, spent)) or "would change nothing",
        "At best": "\n".join(_at_best(plan, tested, margin, _overflowing(estimator))),
    }
    return replace(plan, rows=rows)


def plan_without_training(
    splits: Splits,
    settings: DistillSettings,
    judge: ChatModel | None,
    budget: Budget,
    margin: float,
) -> Plan:
    """Candidates alone are tried on every held-out task, or as many as `eval_limit` allows."""
    limit = settings.sft.eval_limit
    validation, test = (side.scan(limit).count for side in (splits.validation, splits.test))
    sizes = Sizes(0, 0, 0, 0, 0, 0, 0, 0, settings.rl.max_tokens, validation, test, test_base=False)
    tested = splits.limited(sizes)
    if not (groups := _group_sizes(tested)):
        raise InputError(
            "The logs give the logged agent no score on any test task, so there is nothing to hold "
            "a candidate against. Run `pentagym eval` with each model, then `pentagym compare`."
        )
    if judge:
        _probe_judge(judge, splits)
    plan = Plan(
        minutes=min(budget.spent / 60, budget.max_minutes),
        gigabytes=0.0,
        max_minutes=budget.max_minutes,
        stages={_PREPARING: budget.spent / 60, "validation": 0.0, "test": 0.0},
        base_minutes=0.0,
        sizes=sizes,
        judge_calls=0,
        independent_tasks=len(groups),
        best_margin=best_bound(groups, by_definition=not splits.whole),
        rows={},
        timed=False,
    )
    rows = {
        "Call types": "\n".join(_call_types(splits)),
        "Data": "\n".join(_data(splits)),
        "Training": "none, as there is no --model",
        "At best": "\n".join(_at_best(plan, tested, margin, overflowing=0.0)),
    }
    return replace(plan, rows=rows)


def _assume(
    splits: Splits,
    model: str,
    settings: DistillSettings,
    judge: ChatModel | None,
    dropped: str | None,
) -> tuple[Estimator, TokenModel]:
    """A plan for a service calls nothing that is billed, and loads only the tokenizer."""
    with waiting("Loading the tokenizer"):
        timeout, arguments = settings.options.limits.call_timeout, settings.sft.template_args
        served = open_model(model, None, None, timeout, template_args=arguments)
    assert isinstance(served, TokenModel)
    if dropped:
        served.renderer = dropping(served.renderer, dropped)
    available = _available(splits, served, read_weights(local_name(model)).context, judge)
    with waiting("Tokenizing a sample of the logs"):
        load = read_workload(splits.curated, served.renderer, available.context)
    return Estimator(settings, available, load, of_a_service(available.context)), served


def _measure(
    splits: Splits,
    model: str,
    settings: DistillSettings,
    judge: ChatModel | None,
    dropped: str | None,
) -> tuple[Estimator, TokenModel]:
    with waiting(f"Loading {model}"):
        from pentagym.models.local.model import LocalModel  # first, as it configures torch

        started = time.monotonic()
        sft = settings.sft
        local = LocalModel(
            model,
            lora_rank=sft.adapter_rank,
            full=sft.full,
            load_in_4bit=sft.load_in_4bit,
            template_args=sft.template_args,
            image_size=sft.image_size,
        )
        load_seconds = time.monotonic() - started
    if dropped:
        local.renderer = dropping(local.renderer, dropped)
    available = _available(splits, local, local.policy.context, judge)
    with waiting("Tokenizing a sample of the logs"):
        load = read_workload(splits.curated, local.renderer, available.context)
    with waiting("Measuring this machine's speed"):
        from pentagym.distill.estimates.timing import measure

        speed = measure(local, load, load_seconds, settings.rl.teacher)
    while True:
        estimator = Estimator(settings, available, load, speed)
        fits = estimator.peak_bytes(estimator.fit(0)) <= _MEMORY_SHARE * speed.machine_bytes
        shorter = max(load.conversation.lengths) * 3 // 4
        if fits or shorter < max(_SHORTEST_CONTEXT, 2 * load.prefix):
            return estimator, local
        available = replace(available, context=shorter)
        load = read_workload(splits.curated, local.renderer, shorter)


def _thinking_row(model: TokenModel) -> dict[str, str]:
    if not thinks(model):
        return {}
    return {"Thinking": f"The model thinks, which is slow. {how_to_stop_thinking(model.renderer)}"}


def _system_row(
    splits: Splits, renderer: Renderer, estimator: Estimator, sizes: Sizes
) -> dict[str, str]:
    """What `--drop-system` does, or what it would save."""
    try:
        prompt = shared_system(splits.curated)
    except InputError:
        return {}
    tokens = len(renderer.tokenizer.encode(prompt, add_special_tokens=False))
    found = f"The same {tokens:,} tokens in all training logs"
    if renderer.dropped_system == prompt:
        return {"System prompt": f"{found}. The model is trained and served without them."}
    shorter = replace(estimator, load=estimator.load.without_first(tokens))
    saved = (estimator.total(sizes) - shorter.total(sizes)) / 60
    advice = f"--drop-system would save them in each call, and about {saved:.1f} minutes here"
    row = {"System prompt": f"{found}. {advice}, but may cost quality."}
    return row if tokens >= _LONG_SYSTEM_PROMPT else {}


def _available(
    splits: Splits, model: ChatModel, context: int, judge: ChatModel | None
) -> Available:
    conversations, judged, turns = splits.curated.counts, 0.0, Counter[Side]()
    if splits.live:
        sides = splits.env.tasks, splits.validation, splits.test
        train, validation, test = (side.scan().count for side in sides)
    else:
        counts = count_turns(splits.curated)
        turns, tasks = counts.tasks, splits.replay.counts if splits.replay else counts.tasks
        train, validation, test = tasks["train"], tasks["validation"], tasks["test"]
        judged = 1.0 if splits.replay else counts.prose.total() / turns.total()
    return Available(
        live=splits.live,
        conversations=conversations["train"],
        validation_conversations=conversations["validation"],
        train_tasks=train,
        validation_tasks=validation,
        test_tasks=test,
        max_tokens=default_limit(model, splits.env.max_tokens),
        context=context,
        judged_share=judged if judge else 0.0,
        judge_seconds=_probe_judge(judge, splits) if judge else 0.0,
        calibration_tasks=turns["calibration"],
        continued=splits.curated.hold_out.newest,
        test_turns=turns["test"] if splits.replay else 0,
        replayed=splits.replay is not None,
        thinks=thinks(model),
    )


def _probe_judge(judge: ChatModel, splits: Splits) -> float:
    """Returns the seconds that a call will add. An endpoint answers many at once."""
    started = time.monotonic()
    check_judge(splits.by_turn.env)
    each = (time.monotonic() - started) / PROBE_CALLS
    if splits.replay:
        splits.replay.check_judge()
    return each if isinstance(judge, TokenModel) else each / _JUDGED_AT_ONCE


def _group_sizes(tested: Splits) -> list[int]:
    """The conversations of each independent test task that the logged agent has a score on."""
    scored = (rollout.task for rollout in tested.logged().rollouts if rollout.reward is not None)
    units = units_of({task.id: outcome_of(task) for task in scored})
    return list(Counter(unit.group for unit in units).values())


def _call_types(splits: Splits) -> Iterator[str]:
    yield from call_types.breakdown_lines(call_types.breakdown(read_rollouts(splits.curated.run)))
    if chosen := splits.curated.curation.call_type:
        yield f"Only {chosen} is trained and evaluated."


def _data(splits: Splits) -> Iterator[str]:
    yield f"Conversations: {splits.curated.tally()}."
    yield from splits.curated.warnings
    yield from splits.notes


def _left_out(splits: Splits, estimator: Estimator) -> Iterator[str]:
    load = estimator.load
    # The reasons that hold for any model are in the notes on logged turns already.
    known = () if splits.live else count_turns(splits.curated).left_out
    for why, count in load.left_out.items():
        if why not in known:
            about = "" if load.exact else "About "
            yield f"{about}{counted(count, 'training turn')} left out of SFT: {why}."
    if (context := estimator.available.context) < estimator.speed.context:
        yield f"To fit in memory, the context for training is {context:,} tokens."


def _stage_rows(plan: Plan, estimator: Estimator) -> dict[str, str]:
    sizes, available = plan.sizes, estimator.available
    unit = "tasks" if available.whole else "turns"
    passes = sizes.sft_steps / estimator.epoch_steps(sizes.sft_conversations)
    trained = "SFT and RL" if sizes.steps else "SFT"
    doing = {
        "SFT": f"{counted(sizes.sft_steps, 'step')}, {passes:.1f} times over "
        f"{_of(sizes.sft_conversations, available.conversations)} conversations",
        "RL": f"{counted(sizes.steps, 'step')} of {sizes.tasks_per_step} {unit} x "
        f"{sizes.samples} samples" + _rl_note(estimator.settings),
        "validation": f"base, {trained} on "
        f"{_of(sizes.validation_tasks, available.validation_tasks)} {unit}",
        "calibration": f"the kept model on "
        f"{_of(sizes.calibration_tasks, available.calibration_tasks)} turns",
        "hand-over": f"the kept model on {_of(sizes.test_turns, available.test_turns)} test turns",
        "test": f"{'base, ' * sizes.test_base}{trained} on "
        f"{_of(sizes.test_tasks, available.test_tasks)} {unit}"
        + (f", with replies of up to {sizes.max_tokens:,} tokens" if sizes.max_tokens else ""),
    }
    unused = ", ".join(estimator.settings.rl_flags)
    no_rl = f"none, so nothing uses {unused}. --steps N gives it steps." if unused else "none"
    return {
        name[0].upper() + name[1:]: f"{plan.stages[name]:4.1f} min: {text}"
        if name in plan.stages
        else no_rl
        for name, text in doing.items()
        if name in plan.stages or name == "RL"
    }


def _rl_note(settings: DistillSettings) -> str:
    note = f", with {', '.join(settings.rl_flags)}" if settings.rl_flags else ""
    return note + " (timed as if this machine sampled)" * bool(settings.servers.urls)


def _of(used: int, there: int) -> str:
    return f"all {there:,}" if used >= there else f"{used:,} of {there:,}"


def _time(plan: Plan) -> str:
    over = "over the budget" if plan.minutes > plan.max_minutes else "of a budget"
    assumed = "" if plan.timed else ". The service's speed is assumed, not measured"
    return (
        f"about {plan.minutes:.1f} minutes, {over} of {plan.max_minutes:g}, with "
        f"{plan.stages[_PREPARING]:.1f} spent so far{assumed}"
    )


def _more_time(plan: Plan, estimator: Estimator, spent: float) -> Iterator[str]:
    """What twice the budget would add, and then the most that any budget would add."""
    enough = math.ceil((estimator.total(estimator.fit(math.inf)) + spent) / 60 / PLANNED_SHARE)
    before = plan.sizes
    for minutes in sorted({min(enough, math.ceil(2 * plan.max_minutes)), enough}):
        after = estimator.fit(60 * minutes * PLANNED_SHARE - spent)
        if minutes > plan.max_minutes and (gains := list(_gains(before, after))):
            yield f"--max-minutes {minutes} would buy {', '.join(gains)}."
            before = after


def _gains(before: Sizes, after: Sizes) -> Iterator[str]:
    nouns = {
        "sft_conversations": "conversations for SFT",
        "sft_steps": "SFT steps",
        "steps": "RL steps",
        "calibration_tasks": "calibration turns",
        "test_tasks": "test tasks",
    }
    old, new = asdict(before), asdict(after)
    yield from (f"{new[key]:,} {noun}" for key, noun in nouns.items() if new[key] > old[key])
    if after.test_base and not before.test_base:
        yield "the base model's test score"


def _at_best(plan: Plan, tested: Splits, margin: float, overflowing: float) -> Iterator[str]:
    groups, by_definition = plan.independent_tasks, not tested.whole
    if not groups:
        yield (
            'No "switch": the logs give the logged agent no score on any test task. `pentagym '
            "eval` with its model, then `pentagym compare`, can give a verdict."
        )
        return
    shown = (
        f"On {counted(groups, 'independent test task')}, a model that always matched the logged "
        f"agent could be shown to be within {100 * plan.best_margin:.1f} points of it"
    )
    switch = f'"Switch" at a margin of {100 * margin:g}'
    impossible = 'so only "do not switch" and "not enough data" are possible.'
    # Where the logged agent fails, a model can make up for having few tasks.
    logged = tested.logged()
    if tested.live or any(rollout.reward == 0 for rollout in logged.rollouts):
        impossible = "so it takes a model that does better than the logged agent."
    needed = groups_needed(margin, by_definition=by_definition)
    unread = tested.replay and not tested.by_turn.judged
    if plan.best_margin > margin and needed > groups:
        yield f"{shown}. {switch} needs {needed:,}, {impossible}"
    elif plan.best_margin > margin:
        yield f"{shown}. A few often repeated tasks carry much of the weight, {impossible}"
    elif unread or logged.unmeasured + (1 - logged.unmeasured) * plan.best_margin > margin:
        yield f"{shown}, but only in what is measured."
    elif overflowing <= margin:
        yield f'{shown}: enough for "switch" at a margin of {100 * margin:g}.'
    if logged.not_measured:
        yield logged.not_measured
    if overflowing > margin:
        yield (
            f"About {overflowing:.0%} of the conversations go on past this model's context, and "
            f"count as wrong. {switch} needs a model with a longer one."
        )
    if by_definition and not tested.judged and (prose := sum(map(has_prose, tested.test))):
        yield (
            f"{counted(prose, 'test turn')} hold prose. Without --judge, prose in other words than "
            'the logs\' is unverified, and rules out "switch" for its call type.'
        )
    if unread:
        yield 'Without --judge, nothing reads what the user is told, which rules out "switch".'
    if by_definition:
        yield "This measures agreement with the logs. Task success needs a live --env."


def _overflowing(estimator: Estimator) -> float:
    """A context that was lowered to fit memory limits only training."""
    return estimator.load.overflowing * (estimator.available.context == estimator.speed.context)
