"""One short conversation with a tool call, and ways to save and import logs of it."""

import json
from itertools import count

import pentagym as pg
from pentagym.core.messages import ToolSpec
from pentagym.traces import import_traces

SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
FUNCTION = {"name": "find", "description": "Find an order.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"order": "A1"}


def said(role, content):
    return {"role": role, "content": content}


def calling(id_="c1", name="find", arguments=ARGUMENTS):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": id_, "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(content="In Zürich", id_="c1"):
    return {"role": "tool", "tool_call_id": id_, "content": content}


SYSTEM, ASK = said("system", "Help."), said("user", "Where is A1?")
CALL, RESULT, ANSWER = calling(), result(), said("assistant", "It is in Zürich.")
CHAT = [SYSTEM, ASK, CALL, RESULT, ANSWER]


def exchange(messages, **fields):
    """The row of the call that gave the last of these messages."""
    response = {"choices": [{"message": messages[-1]}]}
    return {"request": {"messages": messages[:-1]}, "response": response} | fields


def exchanges(messages, **fields):
    ends = (at + 1 for at, message in enumerate(messages) if message["role"] == "assistant")
    return [exchange(messages[:end], **fields) for end in ends]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def imported(folder, logs, name="logs.jsonl", **options):
    """The result and the rollouts. `logs` are rows, or the file's text or bytes."""
    here = next(path for n in count() if not (path := folder / str(n)).exists())
    here.mkdir()
    logs = lines(logs) if isinstance(logs, list) else logs
    (here / name).write_bytes(logs.encode() if isinstance(logs, str) else logs)
    found = import_traces(here / name, out=here / "run", **options)
    return found, list(pg.read_rollouts(here / "run"))


def assert_is_the_chat(found, rollouts, *, tools=True):
    (rollout,) = rollouts
    assert (found.assistant_turns, found.history_turns, found.skipped) == (2, 0, 0)
    assert [turn.parent for turn in rollout.turns] == [None, 0]
    shown = [(message.role, message.content) for message in rollout.messages]
    assert shown == [(message["role"], message["content"] or "") for message in CHAT]
    (call,) = rollout.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("find", ARGUMENTS)
    assert rollout.messages[3].tool_call_id == call.id
    assert rollout.inferred_tools == (() if tools else ("find",))
    if tools:
        assert all(turn.tools == (ToolSpec(**FUNCTION),) for turn in rollout.turns)
