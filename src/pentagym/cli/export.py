"""`pentagym export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from pentagym.cli import options
from pentagym.cli.console import show, working
from pentagym.cli.summary_text import table


def export_command(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    format: Annotated[
        Literal["chat", "preferences", "parquet", "csv"],
        Option(help="OpenAI fine-tuning lines, pairs for DPO, or a table of rollouts."),
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="[default: named after the run, in this folder]")
    ] = None,
    min_reward: Annotated[
        float | None,
        Option(metavar="X", help="Leave out lower rewards. In a pair, it binds the chosen side."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's rollouts in a format that other tools read.

    \b
    Example:
      pentagym export runs/first --format chat --min-reward 1 --out train.jsonl
    """
    with working(as_json):
        from pentagym.analysis import export

        result = export(run, format, out=out, min_reward=min_reward)
    reasons = "\n".join(f"{count:,} x {reason}" for reason, count in result.left_out.items())
    rows = {
        "Rows": f"{result.rows:,}",
        "Rollouts": f"{result.rollouts:,}",
        "Left out": reasons or "none",
        "Saved in": result.out,
    }
    show(result, table(rows), as_json)
