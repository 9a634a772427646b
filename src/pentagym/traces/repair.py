"""Put back into a request's history what its logger left out, from the calls before it."""

from collections import defaultdict

from pentagym.core.messages import Message
from pentagym.traces.records import Thread


def restore_history(threads: list[Thread]) -> int:
    """With a stateful API a request holds only what is new. Returns how many stay like that."""
    named: dict[str, Thread] = {}
    for thread in threads:
        for name in _names(thread):
            named.setdefault(name, thread)
    following: dict[int, list[Thread]] = defaultdict(list)
    ready, orphans = [], 0
    for thread in threads:
        earlier = named.get(wanted := _continued(thread))
        if earlier is not None and earlier is not thread:
            following[id(earlier)].append(thread)
        else:
            orphans += bool(wanted)
            ready.append(thread)
    for thread in ready:  # which grows meanwhile
        for later in following.pop(id(thread), ()):
            _prepend(thread, later)
            ready.append(later)
    return orphans


def restore_calls(threads: list[Thread]) -> None:
    """Agno logs results without the reply that asked for them, and Koog splits that reply up."""
    single = [(thread, min(thread.calls)) for thread in threads if len(thread.calls) == 1]
    asking = {t.messages[at - 1]: t.messages[at] for t, at in single if t.messages[at].tool_calls}
    for thread, at in single if len(single) > 1 and asking else ():
        if not thread.context:
            history = _with_calls(thread.messages[:at], asking)
            thread.messages = history + thread.messages[at:]
            thread.calls = {len(history): thread.calls[at]}


def _with_calls(history: list[Message], asking: dict[Message, Message]) -> list[Message]:
    """`asking` has each reply with calls, by the message that came before it."""
    mended, waiting, whole = history[:1], len(history[0].tool_calls) if history else 0, set[str]()
    for message in history[1:]:
        ids = {call.id for call in message.tool_calls}
        if waiting and ids and ids < whole:
            continue
        reply = asking.get(mended[-1]) if ids or (message.role == "tool" and not waiting) else None
        if reply and ids < (asked := {call.id for call in reply.tool_calls}):
            mended.append(reply)
            waiting, whole = len(asked), asked
            if ids:
                continue
        elif message.role == "assistant":
            waiting, whole = len(message.tool_calls), set()
        waiting -= bool(waiting and message.role == "tool")
        mended.append(message)
    return mended


def _names(thread: Thread) -> list[str]:
    if not thread.calls:
        return []
    end = max(thread.calls)
    ids = [thread.calls[end].id, *(call.id for call in thread.messages[end].tool_calls)]
    return list(filter(None, ids))


def _continued(thread: Thread) -> str:
    """The id of the call, or of the tool call, that it follows without repeating it."""
    if thread.continues:
        return thread.continues
    sent = thread.messages[: min(thread.calls, default=0)]
    if any(message.role == "user" for message in sent):
        return ""
    return next((m.tool_call_id or "" for m in reversed(sent) if m.role == "tool"), "")


def _prepend(earlier: Thread, later: Thread) -> None:
    history, new = earlier.messages[: max(earlier.calls) + 1], later.messages
    if new[0].role == "system":  # it is sent with every request
        history = [new[0], *history[history[0].role == "system" :]]
        new = new[1:]
    if not later.continues:  # some repeat the calls too
        sent = new[: min(later.calls) - len(later.messages)]
        new = new[max((at + 1 for at, m in enumerate(sent) if m.tool_calls), default=0) :]
    shift = len(history) + len(new) - len(later.messages)
    later.messages = history + new
    later.calls = {at + shift: call for at, call in later.calls.items()}
    later.tools = earlier.tools if later.tools is None else later.tools
