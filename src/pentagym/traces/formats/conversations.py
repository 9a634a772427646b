"""A conversation a row, under any key: OpenAI's fine-tuning files, ShareGPT, preference data.

A file that has a message a row is one conversation, or one for each id.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pentagym.core.messages import Message, Part
from pentagym.runs.logs.targets import INCOMPLETE, MEDIA, REJECTED
from pentagym.traces.records import (
    BAD_ROW,
    REWARD_NAMES,
    REWRITTEN,
    Branch,
    Call,
    Drop,
    Found,
    Fragment,
    Json,
    Notes,
    Place,
    Skip,
    Trace,
    cause_of,
)
from pentagym.traces.shapes import row_fields
from pentagym.traces.shapes.media import read_media
from pentagym.traces.shapes.messages import (
    are_messages,
    is_item,
    is_message,
    merged,
    read_message,
    read_messages,
    without_users_tools,
)
from pentagym.traces.shapes.replies import read_reply, read_usage
from pentagym.traces.shapes.requests import (
    read_response_format,
    read_system,
    read_tools,
    read_tools_of,
    with_system,
)
from pentagym.traces.shapes.serialised import is_serialised
from pentagym.traces.shapes.values import boolean, decoded, first, number, obj, score, snake, text

NAME = "conversations"

_USUAL = ("messages", "conversations", "conversation", "traj", "trajectory")
_TOOLS = ("oai_tools", "tool_defs", "available_tools")
_IDS = ["conversation_id", "session_id", "thread_id", "chat_id", "dialogue_id", "dialog_id"]
_IDS += ["conv_id", "episode_id", "trace_id"]
_POSITIONS = ("message_index", "position", "sequence", "seq", "turn_index", "turn", "step", "index")
_WEIGHTS = ("weight", "loss_weight", "train", "training")
_CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output")
_REJECTED = ["rejected", "rejected_response", "response_rejected", "rejected_messages"]
_REJECTED += ["non_preferred_output"]
_MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
# A part with no source of its own has become a mark, and stands for an image too.
_MEDIA_TAGS = {"<image>": "image", MEDIA: "image", "<video>": "video", "<audio>": "audio"}
_MEDIA_TAG = re.compile(
    rf"(?:\n\n(?=\[))?({'|'.join(map(re.escape, _MEDIA_TAGS))})(?:(?<=\])\n\n)?"
)
_MEDIA_NAME = re.compile(r"^(data:|https?:|@@@)|\.[A-Za-z]\w{2,3}$|\S{300}")
_PROMPTS = ("prompt", "instruction", "question", "input")
_EXCHANGES = (("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
_TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")
_NOT_PREFERRED = "the rejected side of a preference pair"


def matches(row: Json, place: Place) -> bool:
    if _is_pair(row) or _prompt_and_reply(row) or _find(row) is not None:
        return True
    # In a table of messages, a row with a strange role is a broken row of its conversation.
    return is_message(_unwrapped(row)) or (NAME in place.memo and "role" in row)


def read(row: Json, place: Place) -> Iterator[Found]:
    notes, holder = place.notes, row
    if _is_pair(row):
        used, branch = [*_CHOSEN, *_REJECTED, *_USUAL, "prompt"], _from_pair(row, notes)
        holder = obj(row.get("input"))
    elif fields := _prompt_and_reply(row):
        asked, answered = fields
        prompt = row[asked] if asked == "prompt" else _alpaca_prompt(row)
        used = [*fields] if asked == "prompt" else [*fields, "input"]
        branch = _from_prompt(prompt, row[answered], notes)
    elif found := _find(row):
        key, holder, raw = found
        used, branch = [key], _from_messages(raw, notes)
    else:
        place.memo[NAME], message = True, _unwrapped(row)
        group = text(first(snake(obj(row.get("metadata")) | message), *_IDS)) or str(place.path)
        yield Fragment(_assemble, group, (place.where, message))
        return
    _add_row_fields(branch, row | holder, notes)
    used += _add_media(branch, row | holder, place.path.parent, notes)
    trace = Trace(place.where, [branch], session=text(first(snake(row), *_IDS)))
    row_fields.label(trace, row, [*used, *_TOOLS, "tools", "functions", "system"], notes)
    _add_label(trace, row)
    yield trace


def _prompt_and_reply(row: Json) -> tuple[str, str] | None:
    """The names of the two fields, in a row that is one exchange."""
    if row.get("prompt") and "completion" in row and "messages" not in row:
        return "prompt", "completion"
    for asked, answered in _EXCHANGES:
        if row.get(asked) and isinstance(row.get(answered), str):
            # Beside a conversation, these fields only repeat a part of it.
            key, _, listed = _find(row) or (asked, row, [{}])
            if key == asked and obj(listed[-1]).get("role") != "assistant":
                return asked, answered
    return None


def _alpaca_prompt(row: Json) -> str:
    return "\n".join(filter(None, (text(row["instruction"]), text(row.get("input")))))


def _is_pair(row: Json) -> bool:
    chosen = decoded(first(row, *_CHOSEN))
    if are_messages(chosen):
        return True
    is_reply = is_message(chosen) or (isinstance(chosen, str) and boolean(chosen) is None)
    return is_reply and not row.keys().isdisjoint(_REJECTED)


def _unwrapped(row: Any) -> Any:
    """Some logs keep each message in an event, beside its time and its session."""
    if type(row) is dict and "role" not in row and "finish_reason" not in row:
        inner = row.get("message")
        if type(inner) is dict and "role" in inner:
            return {key: row[key] for key in row if key not in ("message", "type")} | inner
    return row


def _find(row: Json, depth: int = 2) -> tuple[str, Json, list[Any]] | None:
    """The row's key that leads to the messages, the object that holds them, and the messages."""
    for key in _USUAL:
        if listed := _listed(row.get(key)):
            return key, row, listed
    if is_message(_unwrapped(row)):  # its parts may look like messages
        return None
    values = {key: decoded(value) for key, value in row.items() if key not in _REJECTED}
    if lists := {key: listed for key, value in values.items() if (listed := _listed(value))}:
        key = max(lists, key=lambda key: len(lists[key]))
        return key, row, lists[key]
    inner = ((key, _find(v, depth - 1)) for key, v in values.items() if depth and type(v) is dict)
    found = [(key, *rest[1:]) for key, rest in inner if rest]
    # Several are conversations keyed by their ids, and the row is only their wrapper.
    return found[0] if len(found) == 1 else None


def _listed(value: Any) -> list[Any]:
    if not isinstance(value := decoded(value), list):
        return []
    if are_messages(value):
        return value
    events = [_unwrapped(one) for one in value]
    sessions = {text(first(snake(obj(one)), *_IDS)) for one in events} - {""}
    # Claude Code's lines are a tree, which has a reader of its own.
    plain = len(sessions) < 2 and not any("parentUuid" in obj(one) for one in events)
    return list(filter(is_message, events)) if plain and are_messages(events) else []


def _from_messages(raw: list[Any], notes: Notes) -> Branch:
    branch = Branch([])
    if any(map(is_item, raw)):
        branch.messages = read_messages(raw, notes)
        branch.calls = {at: Call() for at, m in enumerate(branch.messages) if m.role == "assistant"}
    else:
        for one in without_users_tools(raw, notes):
            _add_message(branch, one, notes)
    return branch


def _add_message(branch: Branch, raw: Any, notes: Notes) -> None:
    start, facts = len(branch.messages), obj(raw)
    branch.messages += read_message(raw, notes, branch.messages)
    reply_id = own if (own := text(facts.get("id"))).startswith("msg_") else ""
    if reply_id and start - 1 in branch.calls and branch.calls[start - 1].id == reply_id:
        start -= 1  # Anthropic's replies may be logged a block at a time
        branch.messages[start:] = merged(branch.messages[start:])
    replies = [at for at, m in enumerate(branch.messages[start:], start) if m.role == "assistant"]
    if replies and (score(first(facts, *_WEIGHTS)) == 0 or boolean(facts.get("is_demo"))):
        branch.context.update(replies)
    elif replies:
        model, logged = text(facts.get("model")) or None, first(facts, "usage", "usage_metadata")
        branch.calls |= {at: Call("", model) for at in replies}
        last = Call(reply_id, model, read_usage(logged) if logged else None)
        row_fields.describe_call(last, facts | {"name": None})
        branch.calls[replies[-1]] = last


def _from_prompt(prompt: Any, completion: Any, notes: Notes) -> Branch:
    """Assistant messages in the prompt are examples that somebody wrote."""
    asked = decoded(prompt) if are_messages(decoded(prompt)) else _as_messages("user", prompt)
    messages = read_messages(asked, notes)
    branch, call = Branch(messages, context=set(range(len(messages)))), Call()
    if are_messages(decoded(completion)):
        messages += read_messages(decoded(completion), notes)
    elif isinstance(completion, str) and completion and not is_serialised(completion):
        messages += read_messages(_as_messages("assistant", completion), notes)
    elif reply := read_reply(completion, notes):
        messages += reply.messages
        call = reply.call
    made = [
        at for at, m in enumerate(messages) if m.role == "assistant" and at not in branch.context
    ]
    branch.calls = {at: call if at == made[-1] else Call() for at in made}
    return branch


def _as_messages(role: str, body: Any) -> list[Json]:
    return [{"role": role, "content": text(body)}]


def _from_pair(row: Json, notes: Notes) -> Branch:
    """The chosen side is a whole conversation, or only what follows the prompt."""
    notes.add(Drop([row[key] for key in _REJECTED if key in row], _NOT_PREFERRED))
    chosen = first(row, *_CHOSEN)
    given = first(row, *_USUAL) or obj(row.get("input")).get("messages")
    prompt = given or first(row, *_PROMPTS)
    if not given and row.get("instruction") and row.get("input"):
        prompt = _alpaca_prompt(row)
    if isinstance(chosen, str) and _TRANSCRIPT.match(whole := text(prompt) + chosen):
        notes.add(Drop([chosen, prompt], REWRITTEN))
        _, *rest = _TRANSCRIPT.split(whole)
        chosen = [{"role": r, "content": t} for r, t in zip(rest[::2], rest[1::2], strict=True)]
    if are_messages(listed := decoded(chosen)):
        branch = _from_messages(listed, notes)
        if not prompt or branch.messages[0].role != "assistant":
            return branch
    if not prompt:
        raise ValueError("a preference pair has no prompt")
    return _from_prompt(prompt, chosen, notes)


def _add_label(trace: Trace, row: Json) -> None:
    """KTO's label says whether the last reply is a good one. A classifier's is its answer."""
    label, (branch,) = first(row, "kto_tag", "label"), trace.branches
    if (good := boolean(label)) is None or not branch.calls:
        return
    reply = branch.messages[max(branch.calls)]
    if boolean(reply.content.rstrip(".")) is good:
        return
    if "kto_tag" in row or text(label).lower() in ("true", "false"):
        has_reward = any(name.lower() in REWARD_NAMES for name, _ in trace.scores)
        trace.scores.append(("label" if has_reward else "reward", float(good)))
    else:  # 0 and 1 may be the numbers of classes, whose names are short
        trace.scores.append(("label", float(good)))
        good = good or (len(reply.content.split()) < 3 and not reply.tool_calls)
    trace.standalone = True
    if not good:
        branch.calls[max(branch.calls)].excluded = REJECTED


def _add_row_fields(branch: Branch, row: Json, notes: Notes) -> None:
    """Add what the row says beside its messages."""
    system = read_system({key: row.get(key) for key in ("system", "system_prompt")}, notes)
    if len(messages := with_system(branch.messages, system)) > len(branch.messages):
        branch.messages = messages
        branch.calls = {at + 1: call for at, call in branch.calls.items()}
        branch.context = {at + 1 for at in branch.context}
    branch.tools = read_tools(first(obj(row.get("info")) | row, *_TOOLS)) or read_tools_of(row)
    for call in branch.calls.values():
        call.model = call.model or text(row.get("model")) or None
        call.response_format = read_response_format(row)
    if branch.calls:
        _describe_calls(list(branch.calls.values()), row)
        last = branch.calls[max(branch.calls)]
        last.cost = row_fields.cost(row)
        if len(branch.calls) == 1:  # else the count is for no one turn, and stays in the data
            last.usage = last.usage or read_usage(row.get("usage"))


def _add_media(branch: Branch, row: Json, folder: Path, notes: Notes) -> list[str]:
    """Put a row's media at its tags, as in LLaVA's format, or else in the user's first message.

    Return the fields that were read whole.
    """
    waiting: dict[str, list[Part]] = {}
    used = []
    for key in (key for key in _MEDIA_FIELDS if first(row, key)):
        cells = listed if isinstance(listed := decoded(row[key]), list) else [row[key]]
        read = [read_media(cell, folder) for cell in cells]
        used += [] if MEDIA in read else [key]
        # An `image` may also be a container's.
        named = any(isinstance(cell, dict) or _MEDIA_NAME.search(text(cell)) for cell in cells)
        if key in used or named or any(_MEDIA_TAG.search(m.content) for m in branch.messages):
            waiting.setdefault(key.removesuffix("s"), []).extend(read)
    if not waiting:
        return []
    notes.add(Drop(branch.messages, REWRITTEN))
    tagged = any(_MEDIA_TAG.search(message.content) for message in branch.messages)
    messages = branch.messages = [_with_media(message, waiting) for message in branch.messages]
    held = {item for message in messages for _, item in message.media}
    if rest := [part for parts in waiting.values() for part in parts if part not in held]:
        at = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
        messages[at] = messages[at].with_parts(
            [*([MEDIA] if tagged else rest), *messages[at].parts]
        )
    return used


def _with_media(message: Message, waiting: dict[str, list[Part]]) -> Message:
    parts: list[Part] = []
    for part in message.parts:
        for piece in _MEDIA_TAG.split(part) if isinstance(part, str) else [part]:
            if isinstance(piece, str) and piece in _MEDIA_TAGS:
                queue = waiting.get(_MEDIA_TAGS[piece])
                piece = queue.pop(0) if queue else MEDIA
            parts.append(MEDIA if message.role == "assistant" and type(piece) is not str else piece)
    return message.with_parts(parts, "")


def _describe_calls(calls: list[Call], row: Json) -> None:
    """Give the row's name to all its calls, its time to the first, its latency to a lone one."""
    of_row = Call()
    row_fields.describe_call(of_row, row)
    for call in calls:
        call.name = call.name or of_row.name
    calls[0].time = calls[0].time or of_row.time
    if len(calls) == 1:
        calls[0].seconds = calls[0].seconds or of_row.seconds


def _assemble(rows: Iterable[tuple[str, Json]]) -> Iterator[Trace | Skip]:
    """A conversation from its rows. After a broken one, no reply has its whole context."""
    ordered = _in_order(list(rows))
    trace = Trace(ordered[0][0], [branch := Branch([])], standalone=True)
    if any(is_item(row) for _, row in ordered):
        trace.branches, ordered = [_from_messages([row for _, row in ordered], trace.notes)], []
    broken = False
    for where, row in ordered:
        start, scores = len(branch.messages), row_fields.scores(row, trace.notes)
        trace.scores += scores
        trace.task_id = trace.task_id or row_fields.task_id(row)
        branch.tools = branch.tools or read_tools_of(row)
        try:
            for message in without_users_tools([row], trace.notes):
                _add_message(branch, message, trace.notes)
        except BAD_ROW as error:
            broken = True
            yield Skip(where, cause_of(error))
        for at in range(start, len(branch.messages)):
            if call := branch.calls.get(at):
                call.scores, call.cost = scores, row_fields.cost(row)
                call.excluded = INCOMPLETE if broken else ""
    trace.id = text(first(snake(ordered[0][1]), *_IDS)) if ordered else ""
    yield trace


def _in_order(rows: list[tuple[str, Json]]) -> list[tuple[str, Json]]:
    """By time, then by position, where every row has one. Ties follow the file's direction."""
    fields = [snake(row) for _, row in rows]
    times = [row_fields.start_time(row) for row in fields]
    positions = [number(first(row, *_POSITIONS)) for row in fields]
    columns = [column for column in (times, positions) if None not in column]
    keys = [tuple(column[at] or 0 for column in columns) for at in range(len(rows))]
    order = list(range(len(rows)))
    if keys[0] > keys[-1] and keys == sorted(keys, reverse=True):
        # Rows that share a time may still be listed oldest first.
        newest_first = fields[-1].get("role") != "assistant"
        order = order[::-1] if newest_first else order
    return [rows[at] for at in sorted(order, key=keys.__getitem__)]
