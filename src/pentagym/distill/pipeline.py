"""From logs to a trained model and a verdict on it: `pentagym distill`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pentagym.analysis.comparing import Arm, Comparison, as_html, read_arm
from pentagym.analysis.comparing.arms import LOGGED_AGENT
from pentagym.analysis.comparing.figures import counted
from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.limits import Limits, check_count, check_not_negative, check_positive
from pentagym.distill.report import BASE, COMMON, RL, SFT, compare_stages, on_data, on_stages
from pentagym.distill.splits import live_course, logged_course
from pentagym.distill.stages import RlSettings, Stages
from pentagym.environment import Environment
from pentagym.loading import load_environment
from pentagym.models.protocols import ChatModel
from pentagym.replay.environment import most_common_tool
from pentagym.rollout.curation import Curation
from pentagym.rollout.evaluation import open_with_progress
from pentagym.rollout.files import atomic, atomic_folder
from pentagym.rollout.folder import RunFolder
from pentagym.rollout.identity import describe_environment, describe_tasks
from pentagym.rollout.progress import say
from pentagym.rollout.stored import REPORT_FILE, RUN_FILE
from pentagym.rollout.summary import Prices
from pentagym.traces.importing import import_traces
from pentagym.trainer.devices import join_devices
from pentagym.trainer.supervised import SftSettings


@dataclass(frozen=True)
class DistillResult:
    best: str
    """The stage that did best on validation: base, SFT or RL."""
    model: str
    reward_before: float | None
    """Of the base model, greedy, on the test tasks."""
    reward_after: float | None
    """Of the best stage."""
    validation: dict[str, float | None]
    comparison: Comparison
    report: str
    out: str


def distill(
    logs: str | Path | Sequence[str | Path],
    model: str | Path,
    *,
    out: str | Path | None = None,
    env: Environment | str | Path | None = None,
    judge: str | Path | ChatModel | None = None,
    tools: str | Path | None = None,
    score: str | None = None,
    mask_contacts: bool = False,
    min_reward: float | None = None,
    max_logged_turns: int | None = None,
    drop_errors: bool = False,
    sft_steps: int | None = None,
    batch_size: int = defaults.SFT_BATCH_SIZE,
    sft_lr: float | None = None,
    steps: int = defaults.STEPS,
    tasks_per_step: int = defaults.TASKS_PER_STEP,
    samples: int = defaults.SAMPLES,
    lr: float | None = None,
    lora_rank: int = defaults.LORA_RANK,
    max_tokens: int | None = None,
    eval_limit: int | None = None,
    seed: int = 0,
    price: tuple[float, float] | None = None,
    logged_price: tuple[float, float] | None = None,
    margin: float = defaults.MARGIN,
    limits: Limits | None = None,
) -> DistillResult:
    """Import logs, fine-tune on them, go on with GRPO, and compare every stage on held-out tasks.

    The arguments are those of `pentagym distill`. The same call on the same `out` resumes it.
    Raises InputError for bad input, and RunError if the reward fails its check or a stage fails.
    """
    join_devices()
    curation, limits = Curation(min_reward, max_logged_turns, drop_errors), limits or Limits()
    # Spelt out, so that a run is the same whether a rate was given or left at its default.
    sft_lr = defaults.SFT_LORA_LR if sft_lr is None else sft_lr
    lr = defaults.LORA_LR if lr is None else lr
    sft = SftSettings(sft_steps, batch_size, sft_lr, lora_rank, False, seed, eval_limit)
    rl = RlSettings(steps, tasks_per_step, samples, lr, max_tokens, seed)
    prices = Prices.of(price), Prices.of(logged_price)
    _check_input(rl, margin, env, judge)
    env = env if env is None or isinstance(env, Environment) else load_environment(env)
    if judge is not None:
        judge = open_with_progress(judge, None, None, limits.call_timeout, "chat")
    # A judge may come back at another address and still be the same model.
    judged = judge and {"model": judge.describe()["model"]}
    identity = {"model": str(model), "judge": judged, "live": env is not None}
    identity |= asdict(curation) | asdict(rl) | {f"sft_{k}": v for k, v in asdict(sft).items()}
    with RunFolder(out, "distill", identity | (_describe(env) if env else {}), {}) as run:
        imported = _import(logs, run.path, tools=tools, score=score, mask_contacts=mask_contacts)
        if env is None:
            course = logged_course(imported, curation, judge, eval_limit)
        else:
            course = live_course(imported, curation, env, eval_limit)
        result = _distill(Stages(course, run.path, sft, rl, limits), model, prices, margin)
        run.save(**asdict(result))
    return result


def _check_input(rl: RlSettings, margin: float, env: object, judge: object) -> None:
    """What a later stage would refuse must not be found out after hours of an earlier one."""
    check_positive(lr=rl.lr)
    check_count(tasks_per_step=rl.tasks_per_step, samples=rl.samples, max_tokens=rl.max_tokens)
    check_not_negative(steps=rl.steps, margin=margin)
    if rl.samples < 2:
        raise InputError(
            f"GRPO compares a task's samples, so it needs 2 or more, not {rl.samples}."
        )
    if margin >= 1:
        raise InputError(f"The margin must be below 1, not {margin:g}. For 5 points, give 0.05.")
    if env is not None and judge is not None:
        raise InputError("Give --env or --judge, not both: a live environment has its own reward.")


def _describe(env: Environment) -> dict[str, str | None]:
    """Its tasks decide which logs are fine-tuned on, so other tasks could be tested once seen."""
    return describe_tasks(env) | describe_environment(env)


def _import(logs: str | Path | Sequence[str | Path], out: Path, **reading: Any) -> Path:
    paths = [Path(p).expanduser() for p in ([logs] if isinstance(logs, str | Path) else logs)]
    if len(paths) == 1 and (paths[0] / RUN_FILE).is_file():
        if any(reading.values()):
            raise InputError(f"{paths[0]} is imported already, so the flags for that cannot apply.")
        return paths[0]
    say("== Importing")
    found = import_traces(paths, out=out / "logs", **reading)
    say(f"{counted(found.conversations, 'conversation')}, {counted(found.skipped, 'row')} skipped.")
    for warning in found.warnings:
        say(f"Warning: {warning}")
    return Path(found.out)


def _distill(
    stages: Stages, base: str | Path, prices: tuple[Prices, Prices], margin: float
) -> DistillResult:
    warnings = stages.check()
    tuned = stages.fine_tune(base)
    models = {BASE: str(base), SFT: tuned.model}
    if stages.rl.steps and (reinforced := stages.reinforce(tuned.model)):
        models[RL] = reinforced

    say("\n== Evaluating")
    validation = {n: stages.examine(n, m, "validation").mean_reward for n, m in models.items()}
    best = _best(validation)
    tested = {name: stages.examine(name, model, "test") for name, model in models.items()}
    arms = {LOGGED_AGENT: replace(stages.course.logged, prices=prices[1])} | _baseline(stages)
    arms |= {name: replace(read_arm(run.out), prices=prices[0]) for name, run in tested.items()}
    notes = [*on_stages(validation, best, stages.rl.steps, arms), *on_data(stages.course, tuned)]
    notes += [f"From the check: {warning}" for warning in warnings]
    comparison = compare_stages(arms, best, notes, margin)

    with atomic(report := stages.out / REPORT_FILE) as draft:
        draft.write_text(as_html(comparison), encoding="utf-8")
    return DistillResult(
        best,
        _keep(models[best], stages.out / "model", trained=best != BASE),
        tested[BASE].mean_reward,
        tested[best].mean_reward,
        validation,
        comparison,
        str(report),
        str(stages.out),
    )


def _keep(model: str, folder: Path, *, trained: bool) -> str:
    """Returns where the model is from now on."""
    if not trained:  # an earlier sitting may have kept one, before failed rollouts were retried
        shutil.rmtree(folder, ignore_errors=True)
        return model
    with atomic_folder(folder) as draft:
        shutil.copytree(model, draft)
    return str(folder)


def _best(validation: Mapping[str, float | None]) -> str:
    """A tie goes to the earlier stage."""
    scored = {name: reward for name, reward in validation.items() if reward is not None}
    return max(scored, key=scored.__getitem__, default=BASE)


def _baseline(stages: Stages) -> dict[str, Arm]:
    course = stages.course
    if course.live or not any(task.data["logged_tools"] for task in course.env.tasks):
        return {}
    return {COMMON: read_arm(stages.examine(COMMON, most_common_tool(course.curated), "test").out)}
