"""A run folder of made-up logs: look an order up, refund it, and say so."""

import json
from dataclasses import replace

import pentagym as pg
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Turn, Usage
from pentagym.runs.folder import RunFolder
from pentagym.runs.logs import conversations as logged

RUSH = {"type": "boolean", "default": False}
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}, "rush": RUSH}}
TOOLS = (ToolSpec("look_up", "Find an order.", ORDER), ToolSpec("refund", "Refund it.", ORDER))


def calling(name, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return pg.Message("assistant", tool_calls=(pg.ToolCall("c", name, text),))


def conversation(order, sample=0, reward=1):
    asked = (pg.Message("system", "Be brief."), pg.Message("user", f"Refund order {order} ."))
    found, done = (pg.Message("tool", text, tool_call_id="c") for text in ("paid", "refunded"))
    turns = [
        Turn(None, asked, calling("look_up", {"order": order}), usage=Usage(90, 10)),
        Turn(0, (found,), calling("refund", {"order": order}), usage=Usage(190, 10)),
        Turn(1, (done,), pg.Message("assistant", f"I refunded {order}."), usage=Usage(290, 10)),
    ]
    return pg.Rollout(
        logged.logged_task(asked, f"order-{order}"),
        sample,
        [replace(turn, tools=TOOLS) for turn in turns],
        score=None if reward is None else pg.Score(reward),
        cost=6.0,
    )


def write_logs(path, conversations):
    with RunFolder(path, logged.KIND, {}, {}) as folder:
        for rollout in conversations:
            folder.append(rollout)
    return path


def order_in(messages):
    return int(messages[1].content.split()[2])


def as_logged(messages):
    turn = sum(message.role == "assistant" for message in messages)
    return conversation(order_in(messages)).turns[turn].reply
