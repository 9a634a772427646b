"""`pentagym check`."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import pentagym as pg
from pentagym.cli import console, options
from pentagym.cli.console import show, table, working
from pentagym.core import defaults
from pentagym.core.settings import EvalSettings, Limits, ModelSettings

if TYPE_CHECKING:
    from pentagym.analysis.check.report import Finding, PassRates, Report

_WIDTH = 100
_INDENT = " " * 13
_LABELS = {"serious": "SERIOUS", "unchecked": "not checked"}
_SHOWN_TASKS = 10


@options.with_flags(
    *ModelSettings.declared(),
    EvalSettings.one("samples", default=defaults.SAMPLES),
    EvalSettings.one("limit", help="Give --model only the first N training tasks."),
    EvalSettings.one("concurrency"),
    EvalSettings.one("max_tokens"),
    EvalSettings.one("seed", help="Fixes which tasks are probed, and a local model's choices."),
    *Limits.declared(),
)
def check_command(
    env: options.Env,
    arg: options.EnvArguments = None,
    tasks: options.TaskFile = None,
    column: options.Columns = None,
    probes: Annotated[
        int | None,
        Option(metavar="N", help="How many tasks to probe. [default: 20, or 4 with unit_tests]"),
    ] = None,
    call_models: Annotated[
        bool,
        Option("--call-models", help="Let the probes call judges, users and side models."),
    ] = False,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Also measure this model's pass rates.")
    ] = None,
    out: options.Out = None,
    *,
    unsafe_host: options.UnsafeHost = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Probe an environment and its reward before spending compute.

    Scripted policies run in the real harness, and call its real tools. The exit status is 1 if a
    finding is serious, or if no rollout could be played.

    \b
    Examples:
      pentagym check env.py
      pentagym check env.py --model HuggingFaceTB/SmolLM2-135M-Instruct --limit 50
    """
    with working(as_json):
        report = pg.check(
            options.environment(env, arg),
            model,
            out=out,
            tasks=options.task_file(tasks, column),
            probes=probes,
            call_models=call_models,
            **options.keywords(flags),
        )
    again = console.environment(env, arg, unsafe_host=unsafe_host) + console.tasks(tasks, column)
    then = _next(report, again, model, flags)
    show(report, _report_text(report), as_json, then=then)
    if not report.passed:
        raise Exit(1)


def _unplayed(report: "Report") -> bool:
    return not report.passed and all(finding.level != "serious" for finding in report.findings)


def _next(report: "Report", env: list[str], model: str | None, flags: dict[str, Any]) -> str:
    if _unplayed(report):
        return console.command("check", *env, "--call-models")
    if not report.passed and report.pass_rates is None:
        return console.command("check", *env)
    if model is None or report.pass_rates is None:
        small = console.SMALL_VISION_MODEL if report.images else console.SMALL_MODEL
        return console.command("eval", *env, "--model", small, "--limit", "20")
    if report.passed and flags["base_url"] is None:
        kept = {"--template-args": flags["template_args"], "--max-tokens": flags["max_tokens"]}
        words = [str(word) for pair in kept.items() if pair[1] is not None for word in pair]
        return console.command("train", *env, "--model", model, *words)
    return console.command("view", Path(report.pass_rates.out))


def _report_text(report: "Report") -> str:
    sections = [
        report.cut_off,
        report.scores and _scores(report),
        report.pass_rates and _pass_rates(report.pass_rates),
        "\n".join(map(_finding, report.findings)),
        _verdict(report),
    ]
    return "\n\n".join(text for text in sections if isinstance(text, str))


def _scores(report: "Report") -> str:
    rows = table({f"  {name}": f"{mean:6.3f}" for name, mean in report.scores.items()})
    total = report.tasks + (report.eval_tasks or 0)
    return f"Mean reward of scripted policies, on {report.probed:,} of {total:,} tasks:\n{rows}"


def _pass_rates(rates: "PassRates") -> str:
    rows = {
        f"  {task.id}": f"{task.passed} of {task.scored} reached {task.pass_mark:.3g}"
        + (", signal" if task.signal else "")
        for task in rates.tasks[:_SHOWN_TASKS]
    }
    if more := len(rates.tasks[_SHOWN_TASKS:]):
        rows["  ..."] = f"{more:,} more, in pass_rates.jsonl"
    return f"The model's rollouts, saved in {rates.out}:\n{table(rows)}"


def _finding(finding: "Finding") -> str:
    lines = f"{finding.name}: {finding.what}".split("\n")
    lines += [f"Fix: {finding.fix}"] if finding.fix else []
    wrapper = textwrap.TextWrapper(
        _WIDTH, _INDENT, _INDENT, break_long_words=False, break_on_hyphens=False
    )
    text = "\n".join(map(wrapper.fill, lines))
    return _LABELS.get(finding.level, finding.level).ljust(len(_INDENT)) + text.lstrip()


def _verdict(report: "Report") -> str:
    levels = [finding.level for finding in report.findings]
    names = {"serious": "serious", "warning": "to look at", "unchecked": "not checked"}
    counts = [f"{levels.count(level)} {name}" for level, name in names.items() if level in levels]
    verdict = "Passed" if report.passed else "Inconclusive" if _unplayed(report) else "Failed"
    return f"{verdict}: {', '.join(counts)}." if counts else f"{verdict}."
