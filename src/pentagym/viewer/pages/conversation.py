"""One branch of a rollout: as messages, with each tool call beside its result, or as tokens."""

import json
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from pentagym.core.media import Image, Media
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Rollout, Tokens, Turn
from pentagym.runs.media import file_name
from pentagym.viewer.folders import Run
from pentagym.viewer.pages.formatting import as_text, indented, link

_SHORT_ARGUMENTS = 90
_SHORT_PROMPT = 4
_HEAD_LINES, _HEAD_CHARACTERS, _WORTH_FOLDING = 12, 1200, 400


_TOKENIZER_FILE = "tokenizer.json"
_SHADES = [math.log(chance) for chance in (0.1, 0.5, 0.9)]


@dataclass
class Call:
    call: ToolCall
    result: Message | None = None

    @property
    def fields(self) -> list[tuple[str, str]] | None:
        """None unless the arguments are a JSON object."""
        try:
            value = json.loads(self.call.arguments.strip() or "{}")
            return [
                (k, v if isinstance(v, str) else indented(as_text(v))) for k, v in value.items()
            ]
        except (ValueError, AttributeError, RecursionError):
            return None

    @property
    def short(self) -> bool:
        return len(self.call.arguments) <= _SHORT_ARGUMENTS


@dataclass
class Entry:
    message: Message
    turn: Turn | None = None
    """Set if the message is a model reply in this rollout, and not part of a prompt."""
    calls: list[Call] = field(default_factory=list)
    forks: list[int] = field(default_factory=list)
    """The other branches that share everything up to here, and no more."""


class Branch(NamedTuple):
    number: int
    turns: list[int]


def branches(rollout: Rollout) -> list[Branch]:
    found = []
    for number, leaf in enumerate(rollout.leaves(), 1):
        turns = [leaf]
        while (parent := rollout.turns[turns[-1]].parent) is not None and parent < turns[-1]:
            turns.append(parent)
        found.append(Branch(number, turns[::-1]))
    return found


def entries(rollout: Rollout, branch: Branch | None = None) -> list[Entry]:
    """A branch's messages. The default branch is the one that ended last."""
    every = branches(rollout)
    if not every:
        return _with_results([Entry(m) for m in (*rollout.task.messages, *rollout.tail)])
    branch = branch or every[-1]
    forks, own = defaultdict(list), set(branch.turns)
    for other in every:
        if other != branch and (shared := own.intersection(other.turns)):
            forks[max(shared)].append(other.number)
    found = []
    for index in branch.turns:
        turn = rollout.turns[index]
        found += [*map(Entry, turn.inputs), Entry(turn.reply, turn, forks=forks[index])]
    return _with_results(found + [Entry(m) for m in rollout.tail if branch == every[-1]])


def common_opening(conversations: list[list[Entry]]) -> int:
    """How many entries, before any reply, they all start with."""
    count = 0
    for first, *others in zip(*conversations, strict=False):
        if first.turn or any(entry != first for entry in others):
            break
        count += 1
    return count


def earlier(entries: list[Entry]) -> int:
    """How many entries to fold away: all but the last of a long prompt, as one with examples."""
    prompt = next((at for at, entry in enumerate(entries) if entry.turn), len(entries))
    return prompt - 1 if prompt > _SHORT_PROMPT else 0


def head_and_rest(text: str) -> tuple[str, str]:
    """A long text's first lines, and what follows. The rest is empty for a short one."""
    head = "".join(text[:_HEAD_CHARACTERS].splitlines(keepends=True)[:_HEAD_LINES])
    if len(head) == _HEAD_CHARACTERS:
        head = head[: head.rfind(" ") + 1] or head
    rest = text[len(head) :]
    return (head, rest) if len(rest) > _WORTH_FOLDING else (text, "")


def question(rollout: Rollout) -> str:
    messages = rollout.task.messages
    parts = next((m.parts for m in reversed(messages) if m.role == "user"), ())
    return " ".join(part if isinstance(part, str) else f"[{part.kind}]" for part in parts)


def image_link(run: Run, media: Media) -> str | None:
    """None unless it is an image that the run holds. The browser must not fetch a remote one."""
    if not isinstance(media, Image) or media.url:
        return None
    return link("image", run, name=file_name(media))


def media_in(value: Any) -> Iterator[Media]:
    if isinstance(value, Media):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from media_in(item)


def _with_results(found: list[Entry]) -> list[Entry]:
    """A result that answers no call of the message before it stays where it is."""
    kept: list[Entry] = []
    for entry in found:
        message = entry.message
        open_calls = kept[-1].calls if kept and message.role == "tool" else []
        answered = (c for c in open_calls if c.result is None and c.call.id == message.tool_call_id)
        if call := next(answered, None):
            call.result = message
        else:
            entry.calls = [Call(call) for call in message.tool_calls]
            kept.append(entry)
    return kept


class Token(NamedTuple):
    id: int
    text: str
    logprob: float | None = None

    @property
    def chance(self) -> float:
        return math.exp(min(0.0, self.logprob or 0.0))

    @property
    def is_break(self) -> bool:
        return self.text.startswith("\n")

    @property
    def shade(self) -> int:
        """From 0 for the least likely."""
        return bisect(_SHADES, self.logprob or 0.0)


class TurnTokens(NamedTuple):
    prompt: list[Token]
    sampled: list[Token]
    version: int

    @property
    def least_likely(self) -> list[Token]:
        unsure = (token for token in self.sampled if token.shade < len(_SHADES))
        return sorted(unsure, key=lambda token: token.chance)[:5]


def find_tokenizer(run: Run) -> Any:
    """The run's tokenizer, or None. Nothing is downloaded, and none of the model's code is run."""
    with suppress(ImportError, OSError, ValueError):
        for path in _tokenizer_paths(run):
            if path.is_file():
                return _load(str(path), path.stat().st_mtime_ns)
    return None


def decode_tokens(tokens: Tokens, tokenizer: Any) -> TurnTokens:
    texts = _texts(tokens.prompt_ids + tokens.sampled_ids, tokenizer)
    prompt = list(map(Token, tokens.prompt_ids, texts))
    logprobs = chain(tokens.logprobs, repeat(None))  # some servers give none
    sampled = list(map(Token, tokens.sampled_ids, texts, logprobs))
    return TurnTokens(prompt, sampled, tokens.policy_version)


def _tokenizer_paths(run: Run) -> Iterator[Path]:
    if own := run.file(f"model/{_TOKENIZER_FILE}"):
        yield own
    name = str(run.settings.get("model"))
    yield Path(name, _TOKENIZER_FILE)

    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, _TOKENIZER_FILE), str):
        yield Path(cached)


@lru_cache(maxsize=4)
def _load(path: str, _: int) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(path)
    except Exception:  # it raises no narrower kind
        return None


def _texts(ids: list[int], tokenizer: Any) -> Iterator[str]:
    """A token that holds the start of a character has no text, and the one that ends it has it."""
    if tokenizer is None:
        yield from (f"{id_} " for id_ in ids)
        return
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    for id_ in ids:
        try:
            yield stream.step(tokenizer, id_) or ""
        except Exception:  # as when a later token changes how an earlier one decodes
            stream = DecodeStream(skip_special_tokens=False)
            yield f"[{id_}]"
