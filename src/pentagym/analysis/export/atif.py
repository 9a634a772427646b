"""Rollouts in Harbor's Agent Trajectory Interchange Format, a file each."""

import json
import mimetypes
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pentagym.analysis.export.folders import Names
from pentagym.analysis.export.selection import Selection, every_message
from pentagym.core.dialects.chat import write_tool
from pentagym.core.media import WEB_TYPES, Audio, Media, Pdf
from pentagym.core.messages import Message, Part, ToolCall
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.version import __version__
from pentagym.runs.media import MEDIA_FOLDER, file_name

Json = dict[str, Any]


def write_atif(selection: Selection, folder: Path, model: str | None) -> int:
    names, stems, count = Names(), dict[str, str](), 0
    for rollout in selection.above_min_reward():
        if not rollout.turns:
            selection.left_out["no reply"] += 1
            continue
        held = (item for message in every_message(rollout) for _, item in message.media)
        if what := next(filter(None, map(_unfit, held)), None):
            selection.left_out[f"holds {what}, which this format cannot carry"] += 1
            continue
        if rollout.task.id not in stems:
            stems[rollout.task.id] = names.make(rollout.task.id)
        step = "" if rollout.step is None else f".{rollout.phase}-{rollout.step}"
        name = f"{stems[rollout.task.id]}{step}.{rollout.sample}"
        text = json.dumps(
            _trajectory(rollout, name, model),
            ensure_ascii=False,
            default=partial(_write_other, folder),
        )
        (folder / f"{name}.json").write_text(f"{text}\n", "utf-8", errors="replace")
        count += 1
    return count


def _unfit(media: Media) -> str | None:
    if isinstance(media, Pdf) or (media.url and isinstance(media, Audio)):
        return media.noun
    if media.url and _type_of_url(media.url) not in WEB_TYPES:
        return "an image at a URL that does not show its type"
    return None


def _type_of_url(url: str) -> str | None:
    with suppress(ValueError):
        return mimetypes.guess_type(urlsplit(url).path)[0]
    return None


def _write_other(folder: Path, value: Any) -> Any:
    """Media becomes a content part that names a file beside the trajectory."""
    if not isinstance(value, Media):
        return str(value)
    if value.url:
        source = {"media_type": _type_of_url(value.url), "path": value.url}
        return {"type": value.kind, "source": source}
    value = value.portable()
    if not (path := folder / (name := f"{MEDIA_FOLDER}/{file_name(value)}")).exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(value.data)
    return {"type": value.kind, "source": {"media_type": value.media_type, "path": name}}


def _content(message: Message) -> str | list[Json | Part]:
    if not message.media:
        return message.content
    return [{"type": "text", "text": p} if isinstance(p, str) else p for p in message.parts]


def _trajectory(rollout: Rollout, name: str, model: str | None) -> Json:
    """ATIF is linear, so the final branch is the trajectory and the others are sub-agents'."""
    last, written = len(rollout.turns) - 1, set[int]()
    whole = _branch(rollout.branch(last), rollout.tail, written, name, model)
    others = [
        _branch(rollout.branch(leaf), (), written, f"{name}.branch-{leaf}", model)
        for leaf in rollout.leaves()
        if leaf != last
    ]
    if others:
        whole["subagent_trajectories"] = others
    usages = [turn.usage for turn in rollout.turns if turn.usage]
    if len(usages) == len(rollout.turns):
        whole["final_metrics"] = {
            "total_prompt_tokens": sum(usage.prompt_tokens for usage in usages),
            "total_completion_tokens": sum(usage.completion_tokens for usage in usages),
        }
    outcome = {
        "task_id": rollout.task.id,
        "sample": rollout.sample,
        "phase": rollout.phase,
        "step": rollout.step,
        "answer": rollout.task.answer,
        "status": rollout.status.value,
        "reward": rollout.reward,
        "parts": rollout.score.parts if rollout.score else {},
        "error": rollout.error,
    }
    return whole | {"extra": {"pentagym": outcome}}


def _branch(
    turns: list[Turn], tail: tuple[Message, ...], written: set[int], name: str, model: str | None
) -> Json:
    """A turn that another branch already has is marked as copied, so that it counts once."""
    steps: list[Json] = []
    ids: list[int] = []
    for turn in turns:
        for message in turn.inputs:
            _add(steps, message, copied=id(turn) in written or message.role == "assistant")
        _add(steps, turn.reply, copied=id(turn) in written)
        ids += turn.tokens.prompt_ids if turn.tokens else []
        if id(turn) not in written:
            steps[-1] |= _call_fields(turn, ids)
        ids += turn.tokens.sampled_ids if turn.tokens else []
        written.add(id(turn))
    for message in tail:
        _add(steps, message, copied=message.role == "assistant")
    tools = {tool.name: write_tool(tool) for turn in turns for tool in turn.tools}
    agent: Json = {
        "name": "pentagym",
        "version": __version__,
        "tool_definitions": [*tools.values()],
    }
    return {
        "schema_version": "ATIF-v1.8",
        "trajectory_id": name,
        "agent": agent | ({"model_name": model} if model else {}),
        "steps": steps,
    }


def _add(steps: list[Json], message: Message, *, copied: bool) -> None:
    if message.role == "tool" and steps and steps[-1]["source"] == "agent":
        result = {"content": _content(message)}
        if any(c["tool_call_id"] == message.tool_call_id for c in steps[-1].get("tool_calls", ())):
            result["source_call_id"] = message.tool_call_id or ""
        steps[-1].setdefault("observation", {"results": []})["results"].append(result)
        return
    source = {"assistant": "agent", "user": "user"}.get(message.role, "system")
    step: Json = {"step_id": len(steps) + 1, "source": source, "message": _content(message)}
    if source == "agent":
        step |= {"reasoning_content": message.reasoning} if message.reasoning else {}
        step |= {"tool_calls": [*map(_tool_call, message.tool_calls)]} if message.tool_calls else {}
    steps.append(step | {"is_copied_context": True} if copied else step)


def _tool_call(call: ToolCall) -> Json:
    """ATIF takes only an object, so anything else that the model wrote is kept beside it."""
    named = {"tool_call_id": call.id, "function_name": call.name}
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments), dict):
            json.dumps(arguments, allow_nan=False)
            return named | {"arguments": arguments}
    return named | {"arguments": {}, "extra": {"raw_arguments": call.arguments}}


def _call_fields(turn: Turn, prompt_ids: list[int]) -> Json:
    metrics: Json = {}
    if turn.usage:
        metrics["prompt_tokens"] = turn.usage.prompt_tokens
        metrics["completion_tokens"] = turn.usage.completion_tokens
    if turn.usage and turn.usage.cached_tokens:
        metrics["cached_tokens"] = turn.usage.cached_tokens
    if turn.usage and turn.usage.cache_write_tokens:
        metrics["extra"] = {"cache_write_tokens": turn.usage.cache_write_tokens}
    if turn.tokens:
        metrics["prompt_token_ids"] = list(prompt_ids)
        metrics["completion_token_ids"] = turn.tokens.sampled_ids
        metrics["logprobs"] = turn.tokens.logprobs
    extra = {
        "stop": turn.stop != "end" and turn.stop,
        "name": turn.name,
        "latency_s": turn.seconds,
        "response_format": turn.response_format,
    }
    fields = {
        "timestamp": turn.time and datetime.fromtimestamp(turn.time, UTC).isoformat(),
        "model_name": turn.model,
        "metrics": metrics,
        "extra": {name: value for name, value in extra.items() if value},
    }
    return {name: value for name, value in fields.items() if value}
