"""`pentagym export`."""

import importlib
from pathlib import Path
from typing import Annotated, Any, Literal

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

Shown = tuple[Any, dict[str, str]]


def export_command(
    source: Annotated[
        str,
        Argument(metavar="RUN|ENV", help="A run folder, or an environment."),
    ],
    format: Annotated[
        Literal[
            "chat", "preferences", "parquet", "csv", "atif", "model", "harbor", "verifiers", "verl"
        ],
        Option(
            help="Of a run: OpenAI fine-tuning lines, pairs for DPO, a table of rollouts, ATIF "
            "trajectories, or the merged model. Of an environment: Harbor tasks, a verifiers "
            "package, or verl's data set and agent loop."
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
        if min_reward is not None and format in (*_PACKAGERS, "model"):
            raise pg.InputError(f"--min-reward chooses rollouts, and {format} exports none.")
        if arg and format not in _PACKAGERS:
            raise pg.InputError(f"--arg is for an environment, but {format} exports a run.")
        if format in _PACKAGERS:
            result, rows = _environment(source, format, options.pairs(arg, "--arg"), out)
        elif format == "model":
            result, rows = _model(source, out)
        else:
            result, rows = _rollouts(source, format, out, min_reward)
    show(result, table(rows), as_json)


def _environment(address: str, format: str, arguments: dict[str, str], out: Path | None) -> Shown:
    result = importlib.import_module(_PACKAGERS[format]).write(address, arguments, out)
    return result, {"Tasks": f"{result.tasks:,}", "Saved in": result.out, "Next": result.next}


def _model(run: str, out: Path | None) -> Shown:
    from pentagym.trainer.merging import export_model

    result = export_model(run, out)
    return result, {"Merged from": result.source, "Saved in": result.out}


def _rollouts(run: str, format: Any, out: Path | None, min_reward: float | None) -> Shown:
    from pentagym.analysis import export

    result = export(Path(run), format, out=out, min_reward=min_reward)
    reasons = "\n".join(f"{count:,} x {reason}" for reason, count in result.left_out.items())
    return result, {
        "Rows": f"{result.rows:,}",
        "Rollouts": f"{result.rollouts:,}",
        "Left out": reasons or "none",
        "Saved in": result.out,
    }
