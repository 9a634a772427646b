"""`pentagym compare`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pentagym.cli import console, options
from pentagym.cli.console import show, working
from pentagym.core.settings import DistillOptions


@options.with_flags(DistillOptions.one("margin"))
def compare_command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN", help="Evaluations, training runs or scored logs.")
    ],
    name: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="One for each run, in order. [default: its folder]"),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="NAME", help="The run to switch from. [default: the first]")
    ] = None,
    candidate: Annotated[
        str | None, Option(metavar="NAME", help="The run to switch to. [default: the last]")
    ] = None,
    *,
    price: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=IN,OUT[,CACHED]",
            help="A run's prices for a million tokens. Repeatable. [default: logged or listed]",
        ),
    ] = None,
    price_per_hour: Annotated[
        list[str] | None,
        Option(metavar="NAME=PRICE", help="What an hour of a run's own server costs. Repeatable."),
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report as one HTML file.")
    ] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Compare runs task by task, and say whether you can switch.

    \b
    Example:
      pentagym compare runs/large runs/small --price large=2.5,10 --html report.html
    """
    with working(as_json):
        from pentagym.analysis.compare import as_text, compare

        comparison = compare(
            runs,
            names=name,
            baseline=baseline,
            candidate=candidate,
            prices={
                run: options.prices(text, "--price")
                for run, text in options.pairs(price, "--price").items()
            },
            price_per_hour={
                run: options.number(text, "--price-per-hour")
                for run, text in options.pairs(price_per_hour, "--price-per-hour").items()
            },
            html=html,
            **flags,
        )
    saved = f"\n\nThe report is in {html}." if html else ""
    show(
        comparison, as_text(comparison) + saved, as_json, then=console.command("view", _above(runs))
    )


def _above(runs: list[Path]) -> Path:
    """The nearest folder that holds all of the runs."""
    folder = Path(os.path.commonpath([run.expanduser().resolve() for run in runs]))
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
