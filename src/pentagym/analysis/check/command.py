"""The two stages of a check: scripted probes, and then a real model if one is given."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from pentagym.analysis.check.pass_rates import read_rates
from pentagym.analysis.check.probes import UNPLAYED, Probing
from pentagym.analysis.check.report import LEVELS, Finding, Report
from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.settings import Limits, check_count
from pentagym.core.template_args import TemplateArgs
from pentagym.environment.environment import Environment, with_tasks
from pentagym.environment.loading import load_environment
from pentagym.models.open import Access
from pentagym.models.protocols import ChatModel
from pentagym.rollout.evaluate import evaluate

_NOT_RUN = Finding(
    "unchecked", "signal", "The model was not run.", "Fix what is serious first, then check again."
)


def check(
    env: Environment | str | Path,
    model: str | Path | ChatModel | None = None,
    *,
    base_url: str | None = None,
    api: Access = "chat",
    api_key: str | None = None,
    extra_body: Mapping[str, Any] | str | None = None,
    template_args: TemplateArgs = None,
    out: str | Path | None = None,
    tasks: Any = None,
    probes: int | None = None,
    call_models: bool = False,
    samples: int = defaults.SAMPLES,
    limit: int | None = None,
    concurrency: int = defaults.EVAL_CONCURRENCY,
    max_tokens: int | None = None,
    seed: int = 0,
    limits: Limits | None = None,
) -> Report:
    """Probe an environment with scripted policies, which call its real tools.

    The arguments are those of `pentagym check`. A defect in the environment is a finding in the
    report. Raises InputError for bad input, such as tasks that do not load.
    """
    check_count(probes=probes, limit=limit, concurrency=concurrency, max_tokens=max_tokens)
    check_count(samples=samples)
    if samples < 2:
        raise InputError(f"A learning signal needs 2 or more samples of a task, not {samples}.")
    given: dict[str, object] = {
        "--base-url": base_url,
        "--api-key-env": api_key,
        "--out": out,
        "--limit": limit,
    }
    given |= {"--extra-body": extra_body, "--template-args": template_args}
    if model is None and (flags := [flag for flag in given if given[flag] is not None]):
        raise InputError(f"{flags[0]} goes with --model.")
    env = env if isinstance(env, Environment) else load_environment(env)
    if tasks is not None and env.parts:
        raise InputError("--tasks does not go with a mixture, whose parts have their own tasks.")
    env = env if tasks is None else with_tasks(env, tasks)
    probed = Probing(probes, seed, call_models, limits or Limits(), concurrency).run(env)
    findings, rates, cut_off = probed.findings, None, None
    passed = all(finding.level != "serious" for finding in findings)
    if model is not None and passed:
        summary = evaluate(
            env,
            model,
            base_url=base_url,
            api=api,
            api_key=api_key,
            extra_body=extra_body,
            template_args=template_args,
            out=out,
            split="train",
            samples=samples,
            limit=limit,
            concurrency=concurrency,
            max_tokens=max_tokens,
            seed=seed,
            limits=limits,
        )
        evaluated = islice(env.tasks, limit)
        rates, found = read_rates(
            Path(summary.out), evaluated, samples, probed.pass_marks, cut_off=bool(summary.cut_off)
        )
        cut_off = summary.cut_off
        findings += found
    elif model is not None:
        findings.append(_NOT_RUN)
    if rates is None and any(finding.name == UNPLAYED.name for finding in findings):
        passed = False
    findings.sort(key=lambda finding: LEVELS.index(finding.level))
    return Report(
        passed,
        probed.tasks,
        probed.eval_tasks or None,
        probed.probed,
        probed.scores,
        findings,
        rates,
        cut_off,
        any(message.images for task in islice(env.tasks, probes) for message in task.messages),
    )
