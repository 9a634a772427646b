"""Findings about failed scripted rollouts, and about the tools as a model sees them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pentagym.analysis.check.policies import ProbeResult
from pentagym.analysis.check.report import Finding, quoted
from pentagym.core.messages import ToolSpec
from pentagym.core.status import Status

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TYPED = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}

_FAILURES = {
    Status.REWARD_FAILED: (
        "The reward failed",
        "Return a finite number for every reply, and a low one for a reply that cannot be read. A "
        "crash counts against the model, and a reward that mostly crashes stops the run.",
    ),
    Status.MODEL_FAILED: (
        "The reference policy raised",
        "It must return text, a tool call or a list of calls, for every turn.",
    ),
    Status.SANDBOX_FAILED: ("The sandbox failed", "Get the sandbox working, then check again."),
    Status.HARNESS_FAILED: (
        "The harness failed",
        "Make it cope with any reply: a crash after a reply counts against the model.",
    ),
    Status.TIMED_OUT: ("The rollout ran out of time", "Make the harness end whatever the replies."),
}
_BEFORE_ANY_CALL = (
    "It failed before it called the model, so see how it starts. If it is a pg.Command, its "
    'program gets the prompt on standard input, and in place of an argument "{prompt}".'
)


def failure_findings(log: list[ProbeResult]) -> Iterator[Finding]:
    if not any(rollout.status.failed for _, rollout in log):
        what = f"All {len(log):,} scripted rollouts ended with a finite reward."
        yield Finding("ok", "failures", what)
    for status, (headline, fix) in _FAILURES.items():
        if failed := [result for result in log if result.rollout.status is status]:
            probe, rollout = failed[0]
            what = (
                f"{headline} in {len(failed):,} of {len(log):,} scripted rollouts, first with "
                f"{probe.name} on task {quoted(probe.task.id)}:\n{rollout.error}"
            )
            unstarted = status is Status.HARNESS_FAILED and not rollout.turns
            yield Finding("serious", "failures", what, _BEFORE_ANY_CALL if unstarted else fix)


def tool_findings(log: list[ProbeResult]) -> list[Finding]:
    offered = (tool for _, rollout in log for turn in rollout.turns for tool in turn.tools)
    tools = list({tool.name: tool for tool in offered}.values())
    found = [finding for tool in tools for finding in _findings_for(tool)]
    if found or not tools:
        return found
    names = ", ".join(tool.name for tool in tools)
    return [Finding("ok", "tools", f"Each tool has a description and a typed schema: {names}.")]


def _findings_for(tool: ToolSpec) -> Iterator[Finding]:
    if problem := _schema_problem(tool):
        what = f"The tool {quoted(tool.name)} would be refused by an endpoint: {problem}."
        fix = "Correct its definition, or let pg.ToolLoop derive one from a function."
        yield Finding("serious", "tools", what, fix)
        return
    if not tool.description.strip():
        what = f"The tool {tool.name} has no description, so a model sees only its name."
        yield Finding("warning", "tools", what, "Give it one. A function's is its docstring.")
    properties = tool.parameters.get("properties", {})
    if untyped := [name for name, schema in properties.items() if not _is_typed(schema)]:
        what = f"The tool {tool.name} does not say what type these take: {', '.join(untyped)}."
        yield Finding("warning", "tools", what, f"Annotate them, as in `{untyped[0]}: int`.")


def _is_typed(schema: Any) -> bool:
    return isinstance(schema, Mapping) and bool(_TYPED & schema.keys())


def _schema_problem(tool: ToolSpec) -> str:
    from jsonschema import Draft202012Validator, SchemaError  # slow, and most rewards do without

    schema = tool.parameters
    if not _NAME.fullmatch(tool.name):
        return "a name has at most 64 letters, digits, underscores and hyphens"
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        return f"its schema is invalid ({error.message})"
    if not isinstance(schema, Mapping) or schema.get("type") != "object":
        return 'its parameters must have "type": "object"'
    missing = set(schema.get("required", ())) - set(schema.get("properties", ()))
    return f"it requires {min(missing)}, which is not among its properties" if missing else ""
