"""What the gateway keeps of recent replies, because an agent cannot send it back."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from pentagym.core import jsonio
from pentagym.core.dialects.base import Json
from pentagym.core.history import digest, message_digest
from pentagym.core.messages import Message, text_with_hashes

MAX_REPLIES = 4096
MAX_STORED_BYTES = 64 << 20


class ReasoningState:
    """Provider data has no place in another API, but the provider wants it back in a tool loop."""

    def __init__(self) -> None:
        self._replies: OrderedDict[Hashable, Message] = OrderedDict()

    def keep(self, before: Message, reply: Message) -> None:
        if reply.provider_data is not None and reply.tool_calls:
            self._replies[_key(before, reply)] = reply
            if len(self._replies) > MAX_REPLIES:
                self._replies.popitem(last=False)

    def restore(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self._replies:
            return messages
        return (*messages[:1], *(self._original(*pair) for pair in pairwise(messages)))

    def _original(self, before: Message, echo: Message) -> Message:
        if not echo.tool_calls or (key := _key(before, echo)) not in self._replies:
            return echo
        self._replies.move_to_end(key)
        reply = self._replies[key]
        return reply if echo.content.strip() in ("", reply.content.strip()) else echo


class StoredResponses:
    """In front of the Responses API: the conversations that end in a reply of another model's.

    The provider does not know those replies' ids, so it could not continue from them, or look up
    their items.
    """

    def __init__(self) -> None:
        self._items: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def keep(self, request: Json, response: Json) -> None:
        if request.get("store") is not False:
            stored = {item["id"]: [item] for item in response["output"]}
            stored[response["id"]] = _input(request) + response["output"]
            for id_, items in stored.items():
                self._items[id_] = jsonio.dumps(items)
                self._size += len(self._items[id_])
        while self._size > MAX_STORED_BYTES:
            self._size -= len(self._items.popitem(last=False)[1])

    def expand(self, request: Json) -> Json:
        """The request with the conversation and the items that it names, if they are here."""
        if not self._items:
            return request
        items = [each for item in _input(request) for each in self._referred(item) or [item]]
        if earlier := self._get(request.get("previous_response_id")):
            rest = {key: value for key, value in request.items() if key != "previous_response_id"}
            return rest | {"input": earlier + items}
        return request if items == _input(request) else request | {"input": items}

    def _referred(self, item: Any) -> list[Any]:
        is_reference = isinstance(item, dict) and item.keys() <= {"type", "id"}
        return self._get(item.get("id")) if is_reference else []

    def _get(self, id_: object) -> list[Any]:
        items: list[Any] = jsonio.loads(self._items.get(str(id_), b"[]"))
        return items


def with_new_ids(reply: Message, messages: Sequence[Message]) -> Message:
    """Some servers number each reply's calls from 0, but agents and APIs need unique ids."""
    if not reply.tool_calls:
        return reply
    taken, calls = {call.id for message in messages for call in message.tool_calls}, []
    for call in reply.tool_calls:
        numbered = (f"{call.id}_{n}" if n else call.id for n in count())
        calls.append(replace(call, id=next(id_ for id_ in numbered if id_ not in taken)))
        taken.add(calls[-1].id)
    return replace(reply, tool_calls=tuple(calls))


def _key(before: Message, reply: Message) -> int:
    return digest(
        text_with_hashes(before), message_digest(reply), *(call.id for call in reply.tool_calls)
    )


def _input(request: Json) -> list[Any]:
    items = request.get("input") or []
    return items if isinstance(items, list) else [{"role": "user", "content": items}]
