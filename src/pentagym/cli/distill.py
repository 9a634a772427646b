"""`pentagym distill`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import pentagym as pg
from pentagym.cli import importing, options
from pentagym.cli.console import show, working
from pentagym.cli.summary_text import table
from pentagym.core import defaults
from pentagym.core.errors import InputError

if TYPE_CHECKING:
    from pentagym.traces.distilling import DistillResult


def distill_command(
    logs: Annotated[
        list[Path], Argument(metavar="LOGS...", help="Log files or folders, or one run folder.")
    ],
    model: options.Model,
    out: options.Out = None,
    env: Annotated[
        str | None,
        Option("--env", metavar="ENV", help="A live environment, for RL and for evaluation."),
    ] = None,
    arg: options.EnvArguments = None,
    harness: options.Harness = None,
    judge: Annotated[
        str | None, Option(metavar="NAME", help="Without --env: a model to score turns in words.")
    ] = None,
    judge_base_url: Annotated[
        str | None, Option(metavar="URL", help="The judge's endpoint, unless it is local.")
    ] = None,
    judge_api_key_env: options.ApiKeyEnv = None,
    tools: importing.Tools = None,
    score: importing.ScoreName = None,
    mask_contacts: importing.MaskContacts = False,
    min_reward: options.MinReward = None,
    max_turns: options.MaxTurns = None,
    drop_errors: options.DropErrors = False,
    sft_steps: options.SftSteps = None,
    batch_size: options.BatchSize = defaults.SFT_BATCH_SIZE,
    sft_lr: Annotated[
        float, Option(metavar="RATE", help="Supervised learning rate.")
    ] = defaults.SFT_LORA_LR,
    steps: Annotated[int, Option(metavar="N", help="GRPO updates; 0 for none.")] = defaults.STEPS,
    tasks_per_step: options.TasksPerStep = defaults.TASKS_PER_STEP,
    samples: options.Samples = defaults.SAMPLES,
    lr: Annotated[float, Option(metavar="RATE", help="GRPO's learning rate.")] = defaults.LORA_LR,
    lora_rank: options.LoraRank = defaults.LORA_RANK,
    max_tokens: options.MaxTokens = None,
    eval_limit: options.EvalLimit = None,
    seed: options.Seed = 0,
    price: Annotated[
        str | None, Option(metavar="IN,OUT", help="The student's prices for a million tokens.")
    ] = None,
    logged_price: Annotated[
        str | None,
        Option(metavar="IN,OUT", help="The logged model's prices. [default: its logged cost]"),
    ] = None,
    margin: options.Margin = defaults.MARGIN,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
) -> None:
    """From an agent's logs to a trained small model, and whether to switch to it.

    \b
    Example:
      pentagym distill langfuse.json --model HuggingFaceTB/SmolLM2-360M-Instruct --out runs/small
    """
    with working(as_json):
        from pentagym.traces.environment import open_judge

        if (arg or harness) and env is None:
            raise InputError("--arg and --harness go with --env.")
        result = pg.distill(
            logs,
            model,
            out=out,
            env=options.environment(env, arg, harness) if env else None,
            judge=open_judge(judge, judge_base_url, judge_api_key_env, _flag),
            tools=tools,
            score=score,
            mask_contacts=mask_contacts,
            min_reward=min_reward,
            max_turns=max_turns,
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
        )
    show(result, _text(result), as_json)


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def _text(result: "DistillResult") -> str:
    from pentagym.analysis.comparing import as_text
    from pentagym.analysis.comparing.results import AGREEMENT

    before, after = (
        "none" if reward is None else f"{reward:.3f}"
        for reward in (result.reward_before, result.reward_after)
    )
    measure = "agreement" if result.comparison.measure == AGREEMENT else "reward"
    untrained = " (the base model: training did not improve it)" if result.best == "base" else ""
    rows = {
        f"Held-out {measure}": f"{before} before, {after} after ({result.best})",
        "Report": result.report,
        "Model": result.model + untrained,
        "To try it": shlex.join(["pentagym", "gateway", "--model", result.model]),
    }
    return f"\n{as_text(result.comparison)}\n\n{table(rows)}"
