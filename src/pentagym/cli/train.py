"""`pentagym train`."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

import pentagym as pg
from pentagym.cli import options
from pentagym.cli.console import show, working
from pentagym.cli.summary_text import table
from pentagym.core import defaults

if TYPE_CHECKING:
    from pentagym.trainer import TrainResult

_LR_HELP = f"Learning rate. [default: {defaults.LORA_LR:g}, or {defaults.FULL_LR:g} with --full]"


def train_command(
    env: options.Env,
    model: options.Model,
    out: options.Out = None,
    arg: options.EnvArguments = None,
    harness: options.Harness = None,
    tasks: options.TaskFile = None,
    column: options.Columns = None,
    steps: Annotated[
        int, Option(metavar="N", help="Updates in all. Raise it to extend a run.")
    ] = defaults.STEPS,
    tasks_per_step: options.TasksPerStep = defaults.TASKS_PER_STEP,
    samples: options.Samples = defaults.SAMPLES,
    max_tokens: options.MaxTokens = None,
    temperature: Annotated[float, Option(metavar="T", help="For sampling.")] = 1.0,
    lr: Annotated[float | None, Option(metavar="RATE", help=_LR_HELP)] = None,
    lora_rank: options.LoraRank = defaults.LORA_RANK,
    full: options.Full = False,
    seed: options.Seed = 0,
    eval_limit: options.EvalLimit = None,
    concurrency: options.Concurrency = defaults.TRAIN_CONCURRENCY,
    tool_timeout: options.ToolTimeout = defaults.TOOL_TIMEOUT,
    reward_timeout: options.RewardTimeout = defaults.REWARD_TIMEOUT,
    rollout_timeout: options.RolloutTimeout = defaults.ROLLOUT_TIMEOUT,
    max_failures: options.MaxFailures = defaults.MAX_FAILURES,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
) -> None:
    """Train a model with GRPO.

    \b
    Example:
      pentagym train env.py --model HuggingFaceTB/SmolLM2-135M-Instruct --out runs/first
    """
    with working(as_json):
        result = pg.train(
            options.environment(env, arg, harness),
            model,
            out=out,
            tasks=options.task_file(tasks, column),
            steps=steps,
            tasks_per_step=tasks_per_step,
            samples=samples,
            max_tokens=max_tokens,
            temperature=temperature,
            lr=lr,
            lora_rank=lora_rank,
            full=full,
            seed=seed,
            eval_limit=eval_limit,
            concurrency=concurrency,
            limits=pg.Limits(
                tool_timeout=tool_timeout,
                reward_timeout=reward_timeout,
                rollout_timeout=rollout_timeout,
                max_failures=max_failures,
            ),
        )
    arguments = [word for item in arg or () for word in ("--arg", item)]
    arguments += ["--harness", harness] if harness else []
    show(result, _text(result, [env, *arguments]), as_json)


def _text(result: "TrainResult", env: list[str]) -> str:
    rows = {
        "Held-out reward before": _reward(result.reward_before, result.failed_before),
        "Held-out reward after": _reward(result.reward_after, result.failed_after),
        **{
            f"  {name}": f"{_reward(part['reward_before'], part['failed_before'])} to "
            + _reward(part["reward_after"], part["failed_after"])
            for name, part in result.environments.items()
        },
        "Model": result.model,
        "Next": shlex.join(["pentagym", "eval", *env, "--model", result.model]),
    }
    return table(rows)


def _reward(reward: float | None, failed: int) -> str:
    if reward is None and not failed:
        return "not measured: the environment has no eval_tasks"
    return f"{'none' if reward is None else format(reward, '.3f')} ({failed} failed)"
