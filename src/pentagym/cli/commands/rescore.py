"""`pentagym rescore`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import pentagym as pg
from pentagym.cli import console, options
from pentagym.cli.console import show, table, working
from pentagym.cli.summary import summary_text
from pentagym.core import defaults

if TYPE_CHECKING:
    from pentagym.analysis.rescore import RescoreSummary


def rescore_command(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder. It is only read.")],
    env: Annotated[
        str, Option("--env", metavar="ENV", help="The environment that has the new reward.")
    ],
    arg: options.EnvArguments = None,
    out: options.Out = None,
    concurrency: options.Concurrency = defaults.EVAL_CONCURRENCY,
    reward_timeout: options.RewardTimeout = defaults.REWARD_TIMEOUT,
    max_failures: options.MaxFailures = defaults.MAX_FAILURES,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
) -> None:
    """Score saved rollouts with a new reward, without the policy.

    \b
    Example:
      pentagym rescore runs/first --env env.py --out runs/stricter
    """
    with working(as_json):
        from pentagym.analysis.rescore import rescore

        summary = rescore(
            run,
            options.environment(env, arg),
            out=out,
            concurrency=concurrency,
            limits=pg.Limits(reward_timeout=reward_timeout, max_failures=max_failures),
        )
    text = f"{_previous_scores(summary)}\n{summary_text(summary)}"
    show(summary, text, as_json, then=console.command("view", Path(summary.out)))


def _previous_scores(summary: "RescoreSummary") -> str:
    mean = "none" if summary.old_mean_reward is None else f"{summary.old_mean_reward:.3f}"
    counts = f"{summary.old_rollouts:,} scored, {summary.old_failed:,} failed"
    counts += f", {summary.old_unscored:,} unscored" if summary.old_unscored else ""
    return table({"Previous": f"{mean}; {counts}", "Changed": f"{summary.changed:,} rewards"})
