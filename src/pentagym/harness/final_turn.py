"""Tell an agent's final answer from its side requests, and make it the rollout's last turn."""

from dataclasses import replace
from itertools import takewhile

from pentagym.core.rollout import Rollout, Turn


def find_final(rollout: Rollout, output: str = "") -> int:
    """The index of the turn with the answer. `output` is what the agent printed or returned."""
    turns = rollout.turns
    texts = {i: t.reply.content.strip() for i, t in enumerate(turns) if not t.reply.tool_calls}
    if printed := [i for i, text in texts.items() if _ends_with(output, text)]:
        return max(printed, key=lambda i: (len(texts[i]), i))
    main = [i for i, turn in enumerate(turns) if not _stands_alone(turn)]
    quoted = [i for i, text in texts.items() if text and text in output]
    return (main or quoted or [len(turns) - 1])[-1]


def move_last(rollout: Rollout, final: int) -> None:
    """A parent must come before its children, so a turn that continued it becomes a root."""
    if final == len(rollout.turns) - 1:
        return
    order = [*(index for index in range(len(rollout.turns)) if index != final), final]
    moved: dict[int | None, int | None] = {old: new for new, old in enumerate(order)}
    rollout.turns[:] = [
        _as_root(rollout, index)
        if (turn := rollout.turns[index]).parent == final
        else replace(turn, parent=moved.get(turn.parent))
        for index in order
    ]


def _ends_with(output: str, reply: str) -> bool:
    """Whole words only: the output 42 does not end with the reply 2."""
    output = output.strip()
    return bool(reply) and output.endswith(reply) and not output[: -len(reply)][-1:].strip()


def _stands_alone(turn: Turn) -> bool:
    """As a request for a title does: it has no tools, continues nothing and answers no call."""
    latest = takewhile(lambda message: message.role != "assistant", reversed(turn.inputs))
    return turn.parent is None and not turn.tools and all(m.role != "tool" for m in latest)


def _as_root(rollout: Rollout, index: int) -> Turn:
    *earlier, turn = rollout.branch(index)
    past = tuple(message for t in earlier for message in (*t.inputs, t.reply))
    ids = [i for t in earlier if t.tokens for i in (*t.tokens.prompt_ids, *t.tokens.sampled_ids)]
    tokens = turn.tokens and replace(turn.tokens, prompt_ids=ids + turn.tokens.prompt_ids)
    return replace(turn, parent=None, inputs=past + turn.inputs, tokens=tokens)
