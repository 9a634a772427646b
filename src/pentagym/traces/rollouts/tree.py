"""Merge one conversation's branches into a tree of turns, in which shared history is held once."""

from dataclasses import replace

from pentagym.core.history import message_digest, prefixes
from pentagym.core.messages import Message
from pentagym.core.rollout import Turn
from pentagym.traces.records import Branch, Call


class Tree:
    def __init__(self, branches: list[Branch]) -> None:
        self.turns: list[Turn] = []
        self.tail: tuple[Message, ...] = ()
        self.calls: list[Call] = []
        self.without_replies = self.duplicates = 0
        self._by_prefix: dict[int, int] = {}
        self._by_call: dict[tuple[int, str], int] = {}
        self._replies = {message_digest(t.messages[at]) for t in branches for at in t.calls}
        if all(branch.time is not None for branch in branches):
            branches.sort(key=lambda branch: (branch.time, len(branch.messages)))
        elif all(len(branch.calls) < 2 for branch in branches):
            branches.sort(key=lambda branch: len(branch.messages))
        for branch in branches:
            self._add(branch)

    def _add(self, branch: Branch) -> None:
        messages = branch.messages
        digests = list(map(message_digest, messages))
        self.without_replies += not branch.calls
        parent, start, last = None, 0, len(messages) - 1
        for at, prefix in enumerate(prefixes(digests)):
            if at == 0 or messages[at].role != "assistant":
                continue
            call = branch.calls.get(at)
            index = self._by_call.get((prefix, call.id)) if call else self._by_prefix.get(prefix)
            # After a rewriting of history, a reply that is a turn elsewhere is only context.
            if (
                index is None
                and not call
                and (at in branch.context or digests[at] in self._replies)
            ):
                continue
            if index is None:
                index = self._add_turn(branch, parent, self._inputs(branch, parent, start, at), at)
                self._replies.add(digests[at])
                self._by_prefix[prefix] = index
                if call:
                    self._by_call[prefix, call.id] = index
            else:
                self.duplicates += call is not None and len(branch.calls) == 1 and at == last
            parent, start = index, at + 1
        if parent is not None and parent == len(self.turns) - 1:
            self.tail = self._inputs(branch, parent, start, len(messages)) or self.tail

    def _add_turn(
        self, branch: Branch, parent: int | None, inputs: tuple[Message, ...], at: int
    ) -> int:
        reply, tools = branch.messages[at], branch.tools or ()
        if call := branch.calls.get(at):
            self.calls.append(call)
            turn = Turn(
                *(parent, inputs, reply, tools, call.stop, call.usage),
                model=call.model,
                name=call.name,
                time=call.time,
                seconds=call.seconds,
                response_format=call.response_format,
            )
        else:
            turn = Turn(parent, inputs, reply, tools, from_history=True)
        self.turns.append(turn)
        self.tail = ()
        return len(self.turns) - 1

    def _inputs(
        self, branch: Branch, parent: int | None, start: int, end: int
    ) -> tuple[Message, ...]:
        """Return a turn's inputs, matching each tool result to its call by id or by position."""
        waiting: dict[int, tuple[str, str]] = {}
        if parent is not None:
            waiting = _awaited(branch.messages[start - 1], self.turns[parent].reply)
        inputs = []
        for message in branch.messages[start:end]:
            if message.role == "assistant":
                waiting = _awaited(message, message)
            elif message.role == "tool" and waiting:
                cited = (n for n, ids in waiting.items() if message.tool_call_id in ids)
                # Gemini's calls have no ids, and frameworks make some up for the results.
                _, recorded = waiting.pop(next(cited, next(iter(waiting))))
                message = replace(message, tool_call_id=recorded)
            inputs.append(message)
        return tuple(inputs)


def _awaited(echo: Message, reply: Message) -> dict[int, tuple[str, str]]:
    pairs = zip(echo.tool_calls, reply.tool_calls, strict=True)
    return dict(enumerate((theirs.id, ours.id) for theirs, ours in pairs))
