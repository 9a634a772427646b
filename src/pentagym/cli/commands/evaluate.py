"""`pentagym eval`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import pentagym as pg
from pentagym.cli import console, options
from pentagym.cli.console import show, working
from pentagym.cli.summary import summary_text
from pentagym.core import defaults


def eval_command(
    env: options.Env,
    model: options.Model,
    base_url: options.BaseUrl = None,
    api: options.Api = "chat",
    api_key_env: options.ApiKeyEnv = None,
    out: options.Out = None,
    arg: options.EnvArguments = None,
    harness: options.Harness = None,
    tasks: options.TaskFile = None,
    column: options.Columns = None,
    split: options.Split = None,
    samples: options.Samples = 1,
    limit: Annotated[int | None, Option(metavar="N", help="Only the first N tasks.")] = None,
    concurrency: options.Concurrency = defaults.EVAL_CONCURRENCY,
    max_tokens: options.MaxTokens = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. [default: the endpoint's, or 1]")
    ] = None,
    seed: options.Seed = 0,
    price: options.Price = None,
    price_per_hour: options.PricePerHour = None,
    ray: options.Ray = None,
    call_timeout: options.CallTimeout = defaults.CALL_TIMEOUT,
    tool_timeout: options.ToolTimeout = defaults.TOOL_TIMEOUT,
    reward_timeout: options.RewardTimeout = defaults.REWARD_TIMEOUT,
    rollout_timeout: options.RolloutTimeout = defaults.ROLLOUT_TIMEOUT,
    max_failures: options.MaxFailures = defaults.MAX_FAILURES,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
) -> None:
    """Collect and score rollouts.

    \b
    Example:
      pentagym eval env.py --model HuggingFaceTB/SmolLM2-135M-Instruct --samples 4
    """
    with working(as_json):
        summary = pg.evaluate(
            options.environment(env, arg, harness),
            model,
            base_url=base_url,
            api=api,
            api_key=options.api_key(api_key_env),
            out=out,
            tasks=options.task_file(tasks, column),
            split=split,
            samples=samples,
            limit=limit,
            concurrency=concurrency,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            price=options.prices(price, "--price") if price else None,
            price_per_hour=price_per_hour,
            ray=options.ray(ray),
            limits=pg.Limits(
                call_timeout=call_timeout,
                tool_timeout=tool_timeout,
                reward_timeout=reward_timeout,
                rollout_timeout=rollout_timeout,
                max_failures=max_failures,
            ),
        )
    show(summary, summary_text(summary), as_json, then=console.command("view", Path(summary.out)))
