"""A finished response of OpenAI's Responses dialect, as the events that would have built it."""

from collections.abc import Iterator

from pentagym.core.dialect import Event, Json

Step = tuple[str, Json]


def stream(response: Json) -> list[Event]:
    empty: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps: list[Step] = [
        (name, {"response": response | empty}) for name in ("created", "in_progress")
    ]
    for index, item in enumerate(response["output"]):
        steps += [(name, data | {"output_index": index}) for name, data in _item_steps(item)]
    steps.append((response["status"], {"response": response}))
    return [
        (f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data)
        for number, (name, data) in enumerate(steps)
    ]


def _item_steps(item: Json) -> Iterator[Step]:
    is_call, where = item["type"] == "function_call", {"item_id": item["id"]}
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | whole
    else:
        yield from _part_steps(item["content"][0], where | {"content_index": 0})
    yield "output_item.done", {"item": item}


def _part_steps(part: Json, where: Json) -> Iterator[Step]:
    kind = part["type"]
    logprobs: Json = {"logprobs": []} if kind == "output_text" else {}
    yield "content_part.added", where | {"part": part | {"text": ""}}
    yield f"{kind}.delta", where | logprobs | {"delta": part["text"]}
    yield f"{kind}.done", where | logprobs | {"text": part["text"]}
    yield "content_part.done", where | {"part": part}
