"""`pentagym export`."""

import importlib
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import pentagym as pg
from pentagym.cli import options
from pentagym.cli.console import show, working
from pentagym.cli.summary_text import table

# Each has `write(address, arguments, out)`, which returns a `bridges.packaged.Packaged`.
_PACKAGERS = {
    "harbor": "pentagym.bridges.harbor.packaging",
    "verifiers": "pentagym.bridges.verifiers.packaging",
    "verl": "pentagym.bridges.verl",
}


def export_command(
    source: Annotated[
        str,
        Argument(metavar="RUN|ENV", help="A run folder, or an environment."),
    ],
    format: Annotated[
        Literal["chat", "preferences", "parquet", "csv", "atif", "harbor", "verifiers", "verl"],
        Option(
            help="Of a run: OpenAI fine-tuning lines, pairs for DPO, a table of rollouts, or ATIF "
            "trajectories. Of an environment: Harbor tasks, a verifiers package, or verl's "
            "data set and agent loop."
        ),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="PATH", help="[default: named after the source, in this folder]"),
    ] = None,
    min_reward: Annotated[
        float | None,
        Option(metavar="X", help="Leave out lower rewards. In a pair, it binds the chosen side."),
    ] = None,
    arg: options.EnvArguments = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's rollouts, or an environment, in a format that other tools read.

    \b
    Examples:
      pentagym export runs/first --format chat --min-reward 1 --out train.jsonl
      pentagym export calculator --format verifiers
    """
    with working(as_json):
        if format in _PACKAGERS and min_reward is not None:
            raise pg.InputError(f"--min-reward is for a run, but {format} exports an environment.")
        if format not in _PACKAGERS and arg:
            raise pg.InputError(f"--arg is for an environment, but {format} exports a run.")
        if format in _PACKAGERS:
            write = importlib.import_module(_PACKAGERS[format]).write
            result = write(source, options.pairs(arg, "--arg"), out)
            rows = {"Tasks": f"{result.tasks:,}", "Saved in": result.out, "Next": result.next}
        else:
            from pentagym.analysis import export

            result = export(Path(source), format, out=out, min_reward=min_reward)
            reasons = (f"{count:,} x {reason}" for reason, count in result.left_out.items())
            rows = {
                "Rows": f"{result.rows:,}",
                "Rollouts": f"{result.rollouts:,}",
                "Left out": "\n".join(reasons) or "none",
                "Saved in": result.out,
            }
    show(result, table(rows), as_json)
