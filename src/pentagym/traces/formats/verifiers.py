"""The traces of verifiers v1: a graph of messages. Its older results are plain conversations."""

from collections.abc import Iterator

from pentagym.traces.records import Branch, Call, Found, Json, Place, Trace
from pentagym.traces.shapes.messages import read_message
from pentagym.traces.shapes.replies import is_cut_off, usage
from pentagym.traces.shapes.requests import read_tools
from pentagym.traces.shapes.values import dig, elapsed, first, number, obj, objects, seconds, text

NAME = "verifiers"


def matches(row: Json, place: Place) -> bool:
    return "nodes" in row and "rewards" in row and "task" in row


def read(row: Json, place: Place) -> Iterator[Found]:
    nodes, task = objects(row["nodes"]), obj(row["task"])
    calls = {call.get("node"): _call(call) for call in objects(row.get("calls"))}
    messages = [read_message(node.get("message"), place.notes) for node in nodes]
    trace = Trace(place.where, [], text(row.get("id")), scores=_scores(row), standalone=True)
    for leaf in sorted(set(range(len(nodes))) - {node.get("parent") for node in nodes}):
        branch = Branch([], tools=read_tools(row.get("tools")))
        for index in _path_to(nodes, leaf):
            if nodes[index].get("sampled"):
                branch.calls[len(branch.messages)] = calls.get(index) or Call()
            else:
                branch.context.add(len(branch.messages))
            branch.messages += messages[index]
        trace.branches.append(branch)
    trace.task_id = text(first(task, "key", "hash") or dig(task, "data", "idx"))
    trace.answer = dig(task, "data", "answer")
    if row.get("ok") is False:
        trace.error = text(dig(objects(row.get("errors") or [{}])[-1], "message")) or "not ok"
    yield trace


def _path_to(nodes: list[Json], leaf: int) -> list[int]:
    indices = [leaf]
    while (parent := nodes[indices[-1]].get("parent")) is not None:
        if not 0 <= parent < indices[-1]:
            raise ValueError("a node's parent does not come before it")
        indices.append(parent)
    return indices[::-1]


def _call(raw: Json) -> Call:
    counts = obj(raw.get("usage"))
    prompt = sum(number(counts.get(k)) or 0 for k in ("prompt_tokens", "cached_input_tokens"))
    return Call(
        f"node {raw.get('node')}",
        text(raw.get("model")) or None,
        usage(prompt, counts.get("completion_tokens"), counts.get("cached_input_tokens")),
        number(counts.get("cost")),
        "token_limit" if is_cut_off(raw.get("finish_reason")) else "end",
        time=(start := seconds(dig(raw, "time", "start")) or None),
        seconds=elapsed(start, seconds(dig(raw, "time", "end"))),
    )


def _scores(row: Json) -> list[tuple[str, float]]:
    """The reward is the weighted sum, and is unknown if any of its parts is."""
    parts, total = [], 0.0
    for name, raw in (rewards := obj(row["rewards"])).items():
        reward = raw if isinstance(raw, dict) else {"score": raw}
        if (score := number(reward.get("score"))) is not None:
            parts.append((name, score))
            total += score * (number(reward.get("weight", 1)) or 0)
    others = [part for part in parts if part[0] != "reward"]
    return [("reward", total), *others] if parts and len(parts) == len(rewards) else others
