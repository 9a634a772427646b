"""`pentagym distill`: check the input, split the logs, make the plan, and hand over to `job`."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pentagym.analysis.compare.arms import LOGGED_AGENT
from pentagym.core.errors import InputError
from pentagym.core.settings import DISTILL, DistillOptions, ImportSettings, Limits, takes
from pentagym.distill.candidates import FOLDER, Candidate, by_name
from pentagym.distill.handover.calibration import check_tool_names, min_calibration, was_trained_on
from pentagym.distill.handover.policy import Policy, run_with_policy
from pentagym.distill.handover.stage import deferred_tools
from pentagym.distill.job import DistillResult, Job
from pentagym.distill.logs import Logs, import_logs
from pentagym.distill.plan import Budget, Plan, make_plan, plan_without_training
from pentagym.distill.ranking import BASE, RL, SFT
from pentagym.distill.report import BASELINES
from pentagym.distill.settings import DistillSettings
from pentagym.distill.splits import Splits, live_splits, logged_splits, replay_splits
from pentagym.distill.stages import Stages, check_reward, check_servers
from pentagym.environment.environment import Environment
from pentagym.environment.loading import load_environment
from pentagym.models.protocols import ChatModel
from pentagym.replay.conversations.environment import ReplayOptions, tool_names
from pentagym.rollout.evaluate import open_with_progress
from pentagym.rollout.fingerprint import describe_environment, describe_tasks
from pentagym.rollout.fingerprint.walker import identify_model
from pentagym.runs.cost.prices import Prices
from pentagym.runs.curation import Curation, HoldOut
from pentagym.runs.folder import RunFolder
from pentagym.runs.training_side import save_training_side
from pentagym.system.progress import say
from pentagym.trainer.backend import check_backend, join_devices, starting_model
from pentagym.trainer.hyperparameters import algorithm_of, check_model_name
from pentagym.trainer.rl import with_unseen_tasks
from pentagym.trainer.servers import check_server_options
from pentagym.trainer.sft import stored_settings
from pentagym.trainer.tracking.trackers import check_trackers

_TRAINED = "sft/checkpoints"
_Model = str | Path | ChatModel


@dataclass(frozen=True)
class PlanResult:
    plan: Plan
    out: str


@takes(*DISTILL)
def distill(
    logs: Logs,
    model: str | Path | None = None,
    *,
    out: str | Path | None = None,
    test: Logs | None = None,
    env: Environment | str | Path | None = None,
    tasks: Any = None,
    candidates: Sequence[Candidate] | None = None,
    judge: _Model | None = None,
    simulator: _Model | None = None,
    user_model: _Model | None = None,
    reads: str | Sequence[str] | None = None,
    writes: str | Sequence[str] | None = None,
    single_turns: bool = False,
    limits: Limits | None = None,
    **keywords: Any,
) -> DistillResult | PlanResult:
    """Import logs, plan, fine-tune, go on with RL, and compare every stage on held-out tasks.

    The arguments are those of `pentagym distill`. Without `model`, it only tries the `candidates`.
    With `plan`, it stops at a PlanResult. The same call on the same `out` resumes it. Raises
    InputError for bad input, and RunError if the reward fails its check or a stage fails.
    """
    own, limits = DistillOptions.pick(keywords), limits or Limits()
    budget, margin = Budget(own.max_minutes, time.monotonic()), own.margin
    join_devices()
    curation = Curation.pick(keywords)
    given = DistillSettings.pick(keywords, limits)
    settings = given.filled_from(stored_settings(out, _TRAINED))
    prices = _prices(settings, own, keywords.get("price"), keywords.get("price_per_hour"))
    tried = by_name(candidates, (LOGGED_AGENT, BASE, SFT, RL, *BASELINES))
    _check_training(model, given, own, prices[0], bool(tried))
    of_replay = {"simulator": simulator, "user_model": user_model, "reads": reads, "writes": writes}
    of_logs = {"judge": judge, "test": test, "always_defer": own.always_defer} | of_replay
    _check_source(env, tasks, of_logs | {"single_turns": single_turns})
    earlier = Policy.load(at) if model and env is None and (at := run_with_policy(model)) else None
    env = env if env is None or isinstance(env, Environment) else load_environment(env)
    env = env if env is None or tasks is None else with_unseen_tasks(env, tasks)
    judge, simulator, user = (_opened(each, limits) for each in (judge, simulator, user_model))
    replay = ReplayOptions(judge, simulator, user, _tool_names(reads), _tool_names(writes))
    identity = _identity(model, replay, env, test) | {"single_turns": single_turns or None}
    identity |= asdict(curation) | settings.describe()
    allowed = settings.options.allow_code_change
    with RunFolder(out, "distill", identity, {}, allow_code_change=allowed) as run:
        base = model and starting_model(model, settings.sft, run.path / "base")
        imported, tested = import_logs(logs, test, run.path, ImportSettings.pick(keywords))
        if env is not None:
            splits = live_splits(imported, curation, env)
        else:
            hold_out = _hold_out(run, model, earlier, margin, imported)
            splits = logged_splits(imported, curation, judge, tested, hold_out)
            splits = _replayed(run, splits, replay, single_turns, _flags(of_replay))
        save_training_side(run.path, splits.curated)
        check_tool_names(splits.curated, deferred_tools(own))
        planned = _stored_plan(run) or (
            make_plan(splits, str(base), settings, judge, budget, margin)
            if base
            else plan_without_training(splits, settings, judge, budget, margin)
        )
        run.save(plan=asdict(planned := planned.trying(tried)))
        if own.plan:
            return PlanResult(planned, str(run.path))
        say(f"\n== Plan\n{planned.text()}")
        _check_budget(planned, settings)
        if planned.sizes.steps and "rl" not in run.record.results:
            check_servers(splits.env, settings)
        warnings = check_reward(splits, settings)
        stages = Stages(splits.limited(planned.sizes), run, settings, planned, budget)
        job = Job(stages, str(model), str(base) if base else None, tried, own, prices, earlier)
        result = job.run([f"From the check: {warning}" for warning in warnings])
        run.save(**asdict(result))
    against = f" The plan was for {planned.minutes:.1f}." if base else ""
    say(f"\nDone in {budget.spent / 60:.1f} minutes.{against}")
    return result


def _prices(
    settings: DistillSettings, own: DistillOptions, price: Any, per_hour: Any
) -> tuple[Prices, Prices]:
    """Of the new model and of the logged one."""
    price = settings.prices if price is None and per_hour is None else price
    return Prices.of(price, per_hour), Prices.of(own.logged_price)


def _check_training(
    model: object, settings: DistillSettings, own: DistillOptions, prices: Prices, trying: bool
) -> None:
    if model is not None:
        check_model_name(model)
        check_backend(settings.rl, algorithm_of(settings.rl), settings.options, settings.servers)
        check_server_options(settings.servers, full=settings.rl.full)
        check_trackers(settings.options.trackers)
        if settings.sft.drop_system and settings.rl.teacher:
            raise InputError(
                "Give --drop-system or --teacher, not both: the teacher scores the student's "
                "tokens, so it would not see the system prompt either."
            )
    elif not trying:
        raise InputError("Give a --model to train, a model at an endpoint to --try, or both.")
    elif prices != Prices():
        raise InputError("--price is for --model. Give each candidate its own, as in price=2.5,10.")
    elif unused := [*settings.training_flags, *_flags({"always_defer": own.always_defer})]:
        raise InputError(
            f"Without --model nothing is trained, so nothing uses {', '.join(unused)}."
        )


def _check_source(env: object, tasks: object, of_logs: Mapping[str, object]) -> None:
    if env is None and tasks is not None:
        raise InputError("--tasks goes with --env. Without one, the tasks come from the logs.")
    if env is not None and (flags := _flags(of_logs)):
        reasons = {
            "--judge": "a live environment has its own reward",
            "--test": "an environment holds out its own tasks",
            "--always-defer": "the hand-over is calibrated without --env",
        }
        why = reasons.get(flags[0], "a live environment is used in place of the logs' replay")
        raise InputError(f"Give --env or {flags[0]}, not both: {why}.")


def _flags(options: Mapping[str, object]) -> list[str]:
    """Those that were given."""
    return [f"--{name.replace('_', '-')}" for name, value in options.items() if value]


def _tool_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else given or ()
    return tuple(sorted(name for each in listed for name in tool_names(each)))


def _opened(model: _Model | None, limits: Limits) -> ChatModel | None:
    if model is None:
        return None
    return open_with_progress(model, None, None, limits.call_timeout, "chat")


def _check_budget(plan: Plan, settings: DistillSettings) -> None:
    if plan.minutes > plan.max_minutes and not settings.sizes_a_stage:
        raise InputError(
            f"The smallest run takes about {plan.minutes:.1f} minutes here, and the budget is "
            f"{plan.max_minutes:g}. Raise --max-minutes, or use a smaller --model."
        )


def _identity(
    model: str | Path | None, replay: ReplayOptions, env: Environment | None, test: object
) -> dict[str, Any]:
    """An environment's tasks must not change: SFT may have trained on the logs of new ones."""
    own: dict[str, Any] = {"model": model and str(model), "live": env is not None}
    models = {"judge": replay.judge, "simulator": replay.simulator, "user_model": replay.user}
    own |= {name: each and identify_model(each) for name, each in models.items()}
    own |= {"reads": replay.reads or None, "writes": replay.writes or None}
    own["own_test"] = test is not None or None
    return own | (describe_tasks(env) | describe_environment(env) if env else {})


def _started(run: RunFolder) -> bool:
    """Whether it has trained or paid for anything, which another split or plan would lose."""
    return any((run.path / folder).is_dir() for folder in (_TRAINED, FOLDER))


def _hold_out(
    run: RunFolder, model: str | Path | None, earlier: Policy | None, margin: float, logs: Path
) -> HoldOut:
    """Whether there is a calibration side is settled before training, whatever the margin later."""
    if not _started(run):
        useless = model is None or (earlier is None and was_trained_on(model, logs))
        run.save(min_calibration=None if useless else min_calibration(margin))
    fewest = run.record.results.get("min_calibration")
    return HoldOut(fewest, frozenset(earlier.seen), newest=True) if earlier else HoldOut(fewest)


def _replayed(
    run: RunFolder, turns: Splits, options: ReplayOptions, single_turns: bool, flags: list[str]
) -> Splits:
    """A run that began on single turns, as all of earlier releases did, stays on them."""
    results = run.record.results
    found: Splits | str = "--single-turns asks for that"
    if _started(run) and not results.get("replayed"):
        found = results.get("no_replay", "this run began on them")
    elif not single_turns:
        found = replay_splits(turns, options)
    if isinstance(found, Splits):
        run.save(replayed=True)
        return found
    if _started(run) and results.get("replayed"):
        raise InputError(f"{run.path} began on a replay, but now {found}. Use another --out.")
    if flags:
        raise InputError(f"{flags[0]} is for a replay, but this run is on single turns: {found}.")
    run.save(replayed=False, no_replay=found)
    why = f"Single turns are scored, and not whole conversations: {found}."
    return replace(turns, notes=[why, *turns.notes])


def _stored_plan(run: RunFolder) -> Plan | None:
    """A run keeps its plan once it has started. Until then, each invocation makes a new one."""
    results = run.record.results
    if not _started(run):
        # An evaluation that was sized by another plan would not resume.
        shutil.rmtree(run.path / "validation", ignore_errors=True)
    elif "plan" in results:
        return Plan.read(results["plan"])
    else:  # trained by a release with no plan, whose later stages scored turns by another rule
        run.save(folder_suffix="-2")
        if "best" in results and (run.path / "rl/model").is_dir():
            run.save(rl={"model": "rl/model", "skipped": None})
    return None
