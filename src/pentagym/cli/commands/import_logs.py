"""`pentagym import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pentagym.cli import console, options
from pentagym.cli.console import show, table, working
from pentagym.core.settings import ImportSettings

if TYPE_CHECKING:
    from pentagym.traces.importer import ImportResult


@options.with_flags(*ImportSettings.declared())
def import_command(
    logs: Annotated[
        list[Path],
        Argument(metavar="FILE", help="Logs: JSON, JSONL, CSV or Parquet files, or folders."),
    ],
    out: options.Out = None,
    *,
    keep_secrets: Annotated[
        bool, Option("--keep-secrets", help="Do not mask API keys, tokens and passwords.")
    ] = False,
    drop_media: Annotated[
        bool, Option("--drop-media", help="Keep only a mark of images, for a text-only model.")
    ] = False,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Turn an agent's logs into a run folder, and say what they lack.

    The format is detected: Langfuse, LangSmith, OpenTelemetry, Phoenix, LiteLLM, OpenAI, Anthropic,
    Gemini, Bedrock, the AI SDK, ShareGPT, ATIF, tau2-bench, Inspect, verifiers, Claude Code, Codex,
    Gemini CLI, OpenCode, OpenHands, mini-swe-agent, or any rows with a list of messages.

    \b
    Example:
      pentagym import langfuse-export/ --out runs/logs
    """
    with working(as_json):
        from pentagym.runs.media import MEDIA_FOLDER
        from pentagym.traces import import_traces

        result = import_traces(
            logs, out=out, keep_secrets=keep_secrets, drop_media=drop_media, **flags
        )
    has_media = Path(result.out, MEDIA_FOLDER).is_dir()
    model = console.SMALL_VISION_MODEL if has_media else console.SMALL_MODEL
    then = console.command("distill", Path(result.out), "--model", model)
    show(result, _text(result), as_json, then=then)


def _text(result: "ImportResult") -> str:
    from pentagym.runs.logs.call_types import breakdown_lines

    history = result.history_turns and f", and {result.history_turns:,} known only from history"
    rows = {
        "Format": ", ".join(result.formats),
        "Conversations": f"{result.conversations:,}",
        "Tasks": f"{result.tasks:,}",
        "Assistant turns": f"{result.assistant_turns:,}{history or ''}",
        "Tool calls": f"{result.tool_calls:,}",
        "Models": ", ".join(f"{name} ({turns:,})" for name, turns in result.models.items()),
        "Reward": _reward(result),
        "Tokens": _tokens(result),
        "Cost": result.cost is not None and f"{result.cost:,.4f}, as logged",
        "Call types": "\n".join(breakdown_lines(result.call_types)),
        "Masked": ", ".join(f"{kind} ({count:,})" for kind, count in result.masked.items()),
        "Skipped": result.skipped and f"{result.skipped:,}, listed in skipped.jsonl",
        "Dropped": "\n".join(map(str, result.dropped)),
        "Not trained on": "\n".join(f"{n:,} {why}" for why, n in result.excluded.items()),
        "Warnings": "\n".join(result.warnings),
        "Saved in": result.out,
    }
    return table({label: text for label, text in rows.items() if text})


def _reward(result: "ImportResult") -> str:
    unscored = result.conversations - result.scored - result.failed
    counts = f"{result.scored:,} scored, {unscored:,} unscored, {result.failed:,} failed"
    if result.mean_reward is None:
        return f"none: {counts}"
    return f"{result.mean_reward:.3f}, from the logged {result.score!r}; {counts}"


def _tokens(result: "ImportResult") -> str:
    if (unknown := result.turns_without_usage) == result.assistant_turns:
        return "not logged"
    cached = f" ({result.cached_tokens:,} cached)" if result.cached_tokens else ""
    text = f"{result.prompt_tokens:,} in{cached}, {result.completion_tokens:,} out"
    return f"{text}; not logged for {unknown:,} turns" if unknown else text
