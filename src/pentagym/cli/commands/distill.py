"""`pentagym distill`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import pentagym as pg
from pentagym.cli import console, options
from pentagym.cli.commands import import_logs
from pentagym.cli.commands.sft import BatchSize, CallType
from pentagym.cli.console import show, table, working
from pentagym.core import defaults
from pentagym.core.errors import InputError

if TYPE_CHECKING:
    from pentagym.distill.pipeline import DistillResult


def _planned(help: str) -> Any:
    return Option(metavar="N", help=f"{help} [default: from the plan]")


def distill_command(
    logs: Annotated[
        list[Path], Argument(metavar="FILE", help="Log files or folders, or one run folder.")
    ],
    model: options.Model,
    out: options.Out = None,
    plan: Annotated[bool, Option("--plan", help="Print the plan, and train nothing.")] = False,
    max_minutes: Annotated[
        float, Option(metavar="M", help="The plan fits the whole command into this.")
    ] = defaults.DISTILL_MINUTES,
    test: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Your own held-out logs, to test on. Repeatable."),
    ] = None,
    env: Annotated[
        str | None,
        Option("--env", metavar="ENV", help="A live environment, for RL and for evaluation."),
    ] = None,
    arg: options.EnvArguments = None,
    harness: options.Harness = None,
    judge: Annotated[
        str | None, Option(metavar="NAME", help="Without --env: a model to score prose.")
    ] = None,
    judge_base_url: Annotated[
        str | None, Option(metavar="URL", help="The judge's endpoint, unless it is local.")
    ] = None,
    judge_api_key_env: options.ApiKeyEnv = None,
    tools: import_logs.Tools = None,
    score: import_logs.ScoreName = None,
    mask_contacts: import_logs.MaskContacts = False,
    call_type: CallType = None,
    min_reward: options.MinReward = None,
    max_logged_turns: options.MaxLoggedTurns = None,
    drop_errors: options.DropErrors = False,
    sft_steps: Annotated[int | None, _planned("Supervised updates.")] = None,
    batch_size: BatchSize = None,
    sft_lr: Annotated[
        float | None,
        Option(
            metavar="RATE", help=f"Supervised learning rate. [default: {defaults.SFT_LORA_LR:g}]"
        ),
    ] = None,
    steps: Annotated[int | None, _planned("GRPO updates; 0 for none.")] = None,
    tasks_per_step: Annotated[int | None, _planned("Tasks behind each GRPO update.")] = None,
    samples: Annotated[int | None, _planned("Rollouts for each of those.")] = None,
    lr: Annotated[
        float | None,
        Option(metavar="RATE", help=f"GRPO's learning rate. [default: {defaults.LORA_LR:g}]"),
    ] = None,
    lora_rank: options.LoraRank = defaults.LORA_RANK,
    max_tokens: Annotated[int | None, _planned("Token limit for one turn.")] = None,
    eval_limit: Annotated[int | None, _planned("Tasks on each held-out side.")] = None,
    seed: options.Seed = 0,
    price: options.Price = None,
    price_per_hour: options.PricePerHour = None,
    logged_price: Annotated[
        str | None,
        Option(
            metavar="IN,OUT[,CACHED]",
            help="The logged model's. [default: its logged cost or list price]",
        ),
    ] = None,
    margin: options.Margin = defaults.MARGIN,
    call_timeout: options.CallTimeout = defaults.CALL_TIMEOUT,
    tool_timeout: options.ToolTimeout = defaults.TOOL_TIMEOUT,
    reward_timeout: options.RewardTimeout = defaults.REWARD_TIMEOUT,
    rollout_timeout: options.RolloutTimeout = defaults.ROLLOUT_TIMEOUT,
    max_failures: options.MaxFailures = defaults.MAX_FAILURES,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
) -> None:
    """Train a small model on logs, and say whether to switch to it.

    \b
    Example:
      pentagym distill langfuse.json --model HuggingFaceTB/SmolLM2-360M-Instruct --out runs/small
    """
    with working(as_json):
        from pentagym.distill.pipeline import PlanResult
        from pentagym.replay.environment import open_judge

        if (arg or harness) and env is None:
            raise InputError("--arg and --harness go with --env.")
        limits = pg.Limits(
            call_timeout=call_timeout,
            tool_timeout=tool_timeout,
            reward_timeout=reward_timeout,
            rollout_timeout=rollout_timeout,
            max_failures=max_failures,
        )
        result = pg.distill(
            logs,
            model,
            out=out,
            plan=plan,
            max_minutes=max_minutes,
            test=test or None,
            call_type=call_type,
            price_per_hour=price_per_hour,
            env=options.environment(env, arg, harness) if env else None,
            judge=open_judge(judge, judge_base_url, judge_api_key_env, limits.call_timeout, _flag),
            tools=tools,
            score=score,
            mask_contacts=mask_contacts,
            min_reward=min_reward,
            max_logged_turns=max_logged_turns,
            drop_errors=drop_errors,
            sft_steps=sft_steps,
            batch_size=batch_size,
            sft_lr=sft_lr,
            steps=steps,
            tasks_per_step=tasks_per_step,
            samples=samples,
            lr=lr,
            lora_rank=lora_rank,
            max_tokens=max_tokens,
            eval_limit=eval_limit,
            seed=seed,
            price=options.prices(price, "--price") if price else None,
            logged_price=options.prices(logged_price, "--logged-price") if logged_price else None,
            margin=margin,
            limits=limits,
        )
    if isinstance(result, PlanResult):
        same = f"the same command with --out {shlex.quote(result.out)}, and without --plan"
        show(result, result.plan.text(), as_json, then=same)
    else:
        show(result, _text(result), as_json, then=_next(result))


def _next(result: "DistillResult") -> str:
    """A model that training did not improve, or that the verdict rejects, is not one to serve."""
    if result.best == "base" or result.comparison.verdict.decision == "do not switch":
        return console.command("view", Path(result.out))
    return console.command("gateway", "--model", result.model)


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def _text(result: "DistillResult") -> str:
    from pentagym.analysis.compare import as_text
    from pentagym.analysis.compare.results import AGREEMENT

    before, after = (
        "not measured" if reward is None else f"{reward:.3f}"
        for reward in (result.reward_before, result.reward_after)
    )
    measure = "agreement" if result.comparison.measure == AGREEMENT else "reward"
    untrained = " (the base model: training did not improve it)" if result.best == "base" else ""
    rows = {
        f"Held-out {measure}": f"{before} before, {after} after ({result.best})",
        "Report": result.report,
        "Model": result.model + untrained,
    }
    return f"\n{as_text(result.comparison)}\n\n{table(rows)}"
