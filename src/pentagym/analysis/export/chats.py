"""Rollouts as training examples: for OpenAI's fine-tuning, and for TRL's DPOTrainer."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from pentagym.analysis.export.selection import Selection, every_message
from pentagym.core import jsonio
from pentagym.core.dialects.chat import write_message, write_tool
from pentagym.core.dialects.parts import write_chat_sent
from pentagym.core.messages import Message, media_after_results, unsupported_media
from pentagym.core.rollout import Rollout, Turn
from pentagym.runs.logs.targets import CUT_OFF

Line = dict[str, Any]


def chat_lines(selection: Selection) -> Iterator[Line]:
    for rollout in selection.trainable():
        if reason := selection.not_a_target(rollout) or _media_openai_refuses(rollout):
            selection.left_out[reason] += 1
            continue
        pairs = list(zip(rollout.turns, selection.objections(rollout), strict=True))
        learned = [turn for turn, reason in pairs if not reason and _has_content(turn)]
        if learned:
            selection.turns_left_out.update(reason for _, reason in pairs if reason)
            yield from _branch_lines(rollout, learned)
        elif reason := next((why for _, why in pairs if why not in (None, CUT_OFF)), None):
            selection.left_out[f"only replies {reason}"] += 1
        else:
            selection.left_out["no reply that is whole and not empty"] += 1


def preference_lines(selection: Selection) -> Iterator[Line]:
    """The best of a group against its worst, the second best against the second worst, and so on.

    All pairs would let one large group outweigh many small ones.
    """
    for _, group in groupby(selection.trainable(), lambda r: (r.step, r.phase, r.task.id)):
        ranked = []
        for rollout in group:
            if what := unsupported_media(every_message(rollout)):
                selection.left_out[f"holds {what}, which this format cannot carry"] += 1
            elif rollout.turns and rollout.reward is not None:
                ranked.append(rollout)
            else:
                selection.left_out["not scored" if rollout.turns else "no reply"] += 1
        ranked.sort(key=lambda rollout: -(rollout.reward or 0))
        while ranked:
            chosen = ranked.pop(0)
            worse = (at for at in reversed(range(len(ranked))) if _is_worse(ranked[at], chosen))
            if reason := selection.not_a_target(chosen) or _bad_reply(selection, chosen):
                selection.left_out[reason] += 1
            elif (at := next(worse, None)) is None:
                selection.left_out["no other sample of the task to pair it with"] += 1
            else:
                yield _pair(chosen, ranked.pop(at))


def _media_openai_refuses(rollout: Rollout) -> str | None:
    for message in every_message(rollout):
        kinds = ("image",) if message.role in ("user", "tool") else ()
        if what := unsupported_media([message], kinds, remote=True):
            return f"holds {what} as {message.role}, which this format cannot carry"
    return None


def _bad_reply(selection: Selection, chosen: Rollout) -> str | None:
    """A pair has no weights for single turns, so one bad reply spoils its chosen side."""
    reason = next(filter(None, selection.objections(chosen)), None)
    return reason and f"has a reply {reason}"


def _branch_lines(rollout: Rollout, learned: list[Turn]) -> Iterator[Line]:
    """Each reply of the policy's is learned once, though branches share their first turns."""
    unlearned = set(map(id, learned))
    for leaf in rollout.leaves():
        turns = rollout.branch(leaf)
        # An example has to end with an assistant message that is learned.
        while turns and id(turns[-1]) not in unlearned:
            turns.pop()
        if not turns:
            continue
        messages = []
        for turn in turns:
            messages += [_for_openai(m, learned=False) for m in media_after_results(turn.inputs)]
            messages.append(_for_openai(turn.reply, learned=id(turn) in unlearned))
            unlearned.discard(id(turn))
        tools = [write_tool(tool) for tool in turns[-1].tools]
        yield {"messages": messages} | ({"tools": tools} if tools else {})


def _has_content(turn: Turn) -> bool:
    return bool(turn.reply.content or turn.reply.tool_calls)


def _for_openai(message: Message, *, learned: bool) -> Line:
    # The format has no field for reasoning.
    raw = write_message(replace(message, reasoning=""), write_chat_sent)
    return raw | {"weight": 0} if message.role == "assistant" and not learned else raw


def _is_worse(other: Rollout, chosen: Rollout) -> bool:
    """Whether it scored less for another answer to the same prompt."""
    if other.reward == chosen.reward:
        return False
    (first, answer), (other_first, other_answer) = _split(chosen), _split(other)
    same_prompt = (first.inputs, first.tools) == (other_first.inputs, other_first.tools)
    return same_prompt and _contents(answer) != _contents(other_answer)


def _split(rollout: Rollout) -> tuple[Turn, list[Message]]:
    """The final branch's first turn, and the messages from its reply to the last reply."""
    first, *rest = rollout.branch(len(rollout.turns) - 1)
    return first, [first.reply, *(m for turn in rest for m in (*turn.inputs, turn.reply))]


def _contents(messages: list[Message]) -> list[object]:
    """The messages without their tool call ids, which servers draw at random."""
    return [
        (m.content, m.reasoning, [(c.name, c.arguments) for c in m.tool_calls]) for m in messages
    ]


def _pair(chosen: Rollout, rejected: Rollout) -> Line:
    first, answer = _split(chosen)
    return {
        "prompt": [_for_templates(message) for message in first.inputs],
        "chosen": [_for_templates(message) for message in answer],
        "rejected": [_for_templates(message) for message in _split(rejected)[1]],
        # As text, which TRL accepts: Arrow would merge different tools' schemas into one.
        "tools": json.dumps([write_tool(tool) for tool in first.tools]),
        "task_id": chosen.task.id,
        "chosen_reward": chosen.reward,
        "rejected_reward": rejected.reward,
    }


def _for_templates(message: Message) -> Line:
    """Hugging Face chat templates want content to be text, and arguments to be an object."""
    raw: Line = write_message(message) | {"content": message.content}
    for call in raw.get("tool_calls", ()):
        with suppress(ValueError):
            if isinstance(arguments := jsonio.loads(call["function"]["arguments"] or "{}"), dict):
                call["function"]["arguments"] = arguments
    return raw
