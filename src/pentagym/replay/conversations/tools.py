"""Work out from logs what each tool does, and which calls to it are the same call."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from pentagym.core import jsonio
from pentagym.core.errors import InputError, unknown
from pentagym.core.messages import Message, ToolCall, ToolSpec, as_text
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.schemas import allowed_types, branches, property_schema
from pentagym.replay.prose import ProseRule
from pentagym.replay.replies import Reply, read_reply, texts_in
from pentagym.replay.turns import shown_before
from pentagym.runs.logs.targets import read_arguments

Keys = tuple[str, ...]
"""A place in a call's arguments, without the positions in lists."""

_READS = re.compile(
    "analyze|browse|calc|calculate|calculator|cat|check|compare|compute|count|describe|diff|"
    "display|du|estimate|fetch|find|get|glob|grep|inspect|list|look|lookup|ls|preview|pwd|query|"
    "read|recommend|reflect|retrieve|scratchpad|search|show|summarize|tail|think|track|translate|"
    "validate|view|wc"
)
_WRITES = re.compile(
    "accept|activate|add|append|apply|approve|archive|assign|book|buy|cancel|change|charge|"
    "checkout|clear|close|create|deactivate|delete|disable|edit|enable|exchange|exec|execute|grant|"
    "insert|invite|join|mark|modify|move|pay|place|play|post|publish|purge|put|recall|refund|"
    "register|reject|remove|rename|replace|reschedule|reserve|reset|return|revoke|run|save|"
    "schedule|send|set|share|skip|submit|subscribe|toggle|transfer|unsubscribe|update|upload|write"
)
_EDITS = re.compile("add|append|clear|create|delete|edit|insert|remove|reset|set|update")
"""Verbs that decide even after one of `_ALSO_NOUNS`, as in `shopping_list_add`."""
_ALSO_NOUNS = re.compile("count|display|estimate|list|preview|pwd|query|search|track|view")
_READ_NOUNS = re.compile("availability|balance|details|forecast|history|info|price|status|weather")
_VAGUE = re.compile("execute|return|run|send")
"""A read's description may open with these too."""
_HAND_OVER = re.compile(
    r"\b(?:escalate|hand ?(?:off|over))\b"
    r"|\b(?:transfer|connect|forward|route|request)\b.*\b(?:human|agent|operator|representative)s?\b"
)
_SPEAKS = re.compile(r"\b(?:answer|ask|chat|message|reply|respond|response|say|speak|talk|tell)\b")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,99})(?:\.\d{1,15})?")
_ERROR = re.compile(
    r"\s*(?:(?:\w*(?:error|exception)|failed|failure|traceback)\b(?!\s*(?:rate|log|count))"
    r"|<tool_use_error>|an error occurred|(?:could not|cannot|unable to) "
    r"|(?:invalid|insufficient|no such) |(?:access|permission) denied"
    r"|[\w #'-]{0,60}\b(?:not found|does not exist)\.?\s*\Z)",
    re.IGNORECASE,
)
_RESULT = re.compile(r"\s*(?:[\[{]|<tool_res|observation:|api output:)", re.IGNORECASE)
_SAMPLES = 30
_ENOUGH = 3


class Kind(StrEnum):
    READ = "only read"
    WRITE = "change state"
    HAND_OVER = "hand over"
    SPEAK = "speak to the user"


@dataclass(frozen=True)
class ToolRule:
    kind: Kind
    why: str = ""
    """The evidence for `kind`, where it is not the tool's name."""
    prose: frozenset[Keys] = frozenset()
    """Arguments whose wording does not tell one call from another."""
    constant: str | None = None
    """The result that every logged call had, if there is one."""
    scratchpad: bool = False
    """It takes only prose, and neither changes nor reveals anything."""
    ends: bool = False
    """A successful call ends the conversation."""
    as_user: bool = False
    """The logs give its result as a user's message."""
    asks: bool = False
    """It speaks to the user, and the user's answer is its result."""


class Exchange(NamedTuple):
    call: ToolCall
    result: str | None
    after: Message | None
    """The first message after the reply and its results."""


class ToolEvidence:
    """Give it every conversation, and then ask for the `rules`."""

    def __init__(self) -> None:
        self._prose = ProseRule()
        self._training: dict[str, _Seen] = defaultdict(_Seen)
        self._held_out: dict[str, _Seen] = defaultdict(_Seen)
        self._specs: dict[str, ToolSpec] = {}
        self._volatile: set[str] = set()
        self._suspects: Counter[tuple[str, str]] = Counter()
        self.calls = self.answered = 0

    def add(self, rollout: Rollout, *, held_out: bool) -> None:
        """Held-out conversations count only for the tools that the training side never calls."""
        seen = self._held_out if held_out else self._training
        for index, turn in enumerate(rollout.turns):
            self._specs.update((tool.name, tool) for tool in turn.tools)
            names = {call.name for call in turn.reply.tool_calls}
            if wanted := [name for name in names if len(seen[name].samples) < _SAMPLES]:
                reply = read_reply(turn.reply)
                if not held_out:
                    self._prose.learn(reply, "", partial(shown_before, rollout, index))
                for name in wanted:
                    seen[name].samples.append((reply, turn))
        found = list(exchanges(main_branch(rollout)))
        for exchange in found:
            seen[exchange.call.name].add(exchange, last_call=exchange is found[-1])
            self.calls += 1
            self.answered += exchange.result is not None or _gives_result(exchange.after)
        if not held_out:
            self._note_changed_answers(found)

    def rules(self, reads: Collection[str], writes: Collection[str]) -> dict[str, ToolRule]:
        seen = self._held_out | self._training
        rules = {name: self._rule(name, seen.get(name, _Seen())) for name in sorted(self._specs)}
        for name in (*reads, *writes):
            if name not in rules:
                raise InputError(unknown("tool", name, rules))
            if name in reads and name in writes:
                raise InputError(f"{name} is given both as a tool that reads and one that writes.")
            kind = Kind.READ if name in reads else Kind.WRITE
            prose = self._prose_keys(name, seen.get(name, _Seen()))
            rules[name] = replace(rules[name], kind=kind, why="as given", prose=prose, asks=False)
        return {name: self._finished(name, rule) for name, rule in rules.items()}

    def _rule(self, name: str, seen: "_Seen") -> ToolRule:
        words, prose = _words(name), self._prose_keys(name, seen)
        as_user = 2 * seen.given_as_user > seen.calls
        # A few equal results may be chance, and a held-out one must not reach training.
        trusted = name in self._training and seen.succeeded >= _ENOUGH
        constant = next(
            (r for r in seen.results if len(seen.results) == 1 and (trusted or not r)), None
        )
        asks = words.startswith("ask ") and bool(re.search("user|customer|question", words))
        speaks = _SPEAKS.search(words) and not as_user and 2 * seen.user_next > seen.calls
        # If the calls go on, the work went to another of the agent's own roles.
        if _HAND_OVER.search(words) and 2 * seen.continued <= seen.succeeded:
            return ToolRule(Kind.HAND_OVER, "", prose, constant, ends=True, as_user=as_user)
        if speaks or (asks and prose):
            receipt = (constant or "") if speaks and seen.results else None
            return ToolRule(Kind.SPEAK, "", prose, receipt, asks=not speaks)
        ends = seen.last == seen.succeeded >= _ENOUGH
        return ToolRule(*self._kind(name), prose, constant, ends=ends, as_user=as_user)

    def _finished(self, name: str, rule: ToolRule) -> ToolRule:
        """A read's answer depends on how it is asked, unless it is always the same."""
        if rule.kind is not Kind.READ:
            return rule
        listed = {(key,) for key in self._specs[name].parameters.get("properties") or ()}
        if rule.constant is not None and listed and listed <= rule.prose:
            return replace(rule, scratchpad=True)
        return replace(rule, prose=frozenset())

    def _kind(self, name: str) -> tuple[Kind, str]:
        for (suspect, read), count in self._suspects.items():
            if suspect == name and count >= 2 and read not in self._volatile:
                return Kind.WRITE, f"{read} answers differently after it"
        named, described = _kind_by_name(name), _kind_by_description(self._specs[name].description)
        if described and described is not named and (named is None or _is_ambiguous(name)):
            return described, "by its description"
        return (named, "") if named else (Kind.WRITE, "assumed")

    def _prose_keys(self, name: str, seen: "_Seen") -> frozenset[Keys]:
        texts, prose = Counter[Keys](), Counter[Keys]()
        for reply, turn in seen.samples:
            found = self._prose.find(reply, "", turn)
            for path, _ in texts_in(reply):
                if path[0] == "calls" and reply.calls[int(path[1])].name == name:
                    keys = tuple(key for key in path[2:] if isinstance(key, str))
                    texts[keys] += 1
                    prose[keys] += path in found
        return frozenset(keys for keys in texts if 2 * prose[keys] > texts[keys])

    def _note_changed_answers(self, found: Sequence[Exchange]) -> None:
        """If a read's answer changes across one other call, that call is no read either."""
        latest: dict[tuple[str, str], int] = {}
        for at, (call, result, after) in enumerate(found):
            if (
                result is not None
                and not is_error(result)
                and _kind_by_name(call.name) is Kind.READ
            ):
                before = latest.get((call.name, call.arguments))
                if before is not None and at - before <= 2 and found[before].result != result:
                    if at - before == 1:
                        self._volatile.add(call.name)
                    elif _kind_by_name(between := found[at - 1].call.name) is Kind.READ:
                        self._suspects[between, call.name] += between != call.name
                latest[call.name, call.arguments] = at
            if after is not None and after.role == "user":
                latest.clear()


@dataclass
class _Seen:
    """What the calls to one tool looked like."""

    calls: int = 0
    succeeded: int = 0
    last: int = 0
    """Those that succeeded and ended the conversation."""
    continued: int = 0
    """Those that succeeded and had more calls after them."""
    user_next: int = 0
    given_as_user: int = 0
    results: set[str] = field(default_factory=set)
    """Two at most."""
    samples: list[tuple[Reply, Turn]] = field(default_factory=list)

    def add(self, exchange: Exchange, *, last_call: bool) -> None:
        _, result, after = exchange
        self.calls += 1
        self.user_next += after is not None and after.role == "user"
        self.given_as_user += result is None and _gives_result(after)
        if result is None or not is_error(result):
            self.succeeded += 1
            self.last += after is None
            self.continued += not last_call
            if result is not None and len(self.results) < 2:
                self.results.add(result)


def main_branch(rollout: Rollout) -> list[Message]:
    """The conversation with the most calls. The last may be a side call, as for a title."""
    if len(leaves := rollout.leaves()) == 1:
        return rollout.messages
    others = (
        [message for turn in rollout.branch(leaf) for message in (*turn.inputs, turn.reply)]
        for leaf in reversed(leaves[:-1])
    )
    found = chain([rollout.messages], others)
    return max(found, key=lambda messages: sum(len(m.tool_calls) for m in messages))


def exchanges(messages: Sequence[Message]) -> Iterator[Exchange]:
    for at, message in enumerate(messages):
        if message.tool_calls:
            end = at + 1
            while end < len(messages) and messages[end].role == "tool":
                end += 1
            after = messages[end] if end < len(messages) else None
            results = results_of(message.tool_calls, messages[at + 1 : end])
            yield from (
                Exchange(c, r, after) for c, r in zip(message.tool_calls, results, strict=True)
            )


def results_of(calls: Sequence[ToolCall], given: Sequence[Message]) -> list[str | None]:
    """By id where the ids tell the calls apart, and otherwise in order."""
    by_id, ids = {m.tool_call_id: as_text(m) for m in given}, {call.id for call in calls}
    if len(by_id) == len(given) and len(ids) == len(calls) and by_id.keys() <= ids:
        return [by_id.get(call.id) for call in calls]
    return [as_text(given[at]) if at < len(given) else None for at in range(len(calls))]


def is_error(result: str) -> bool:
    """Whether a result says that the call was not carried out."""
    if not result.lstrip().startswith("{"):
        return bool(_ERROR.match(result))
    try:
        fields = jsonio.loads(result)
    except ValueError:
        return bool(re.match(r"\s*\{'error': (?!None|False)", result))
    if any(fields.get(key) for key in ("error", "errors", "isError", "is_error")):
        return True
    refused = fields.get("success") is False or fields.get("ok") is False
    return refused or fields.get("status") in ("error", "failed", "failure")


def normal_arguments(call: ToolCall, spec: ToolSpec | None) -> dict[str, Any] | None:
    """Arguments with numbers in one form. None if they are not a JSON object."""
    arguments, schema = read_arguments(call), spec.parameters if spec else {}
    if arguments is None or jsonio.is_deeper(arguments, 64):
        return None
    normal: dict[str, Any] = _normal(arguments, schema, schema)
    return normal


def essential(arguments: dict[str, Any], spec: ToolSpec | None, prose: Collection[Keys]) -> Any:
    """Without prose, and without what equals its default. Null is the default if there is none."""
    schema = spec.parameters if spec else {}
    return _essential(arguments, schema, schema, prose, ())


def call_key(name: str, arguments: Any) -> bytes:
    text = json.dumps([name, arguments], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def scalars(value: Any) -> Iterator[str]:
    """Each text and number in a value, as text."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from scalars(item)
    elif value is not None and value != "" and not isinstance(value, bool):
        yield str(value)


def _normal(value: Any, schema: Any, root: Any) -> Any:
    if isinstance(value, dict):
        return {k: _normal(v, property_schema(schema, k, root), root) for k, v in value.items()}
    if isinstance(value, list):
        items = _item_schema(schema, root)
        return [_normal(item, items, root) for item in value]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        # As a typed function's own validation would read it.
        types = allowed_types(schema, root)
        if "string" not in types and types & {"integer", "number"}:
            value = json.loads(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _essential(value: Any, schema: Any, root: Any, prose: Collection[Keys], keys: Keys) -> Any:
    if isinstance(value, list):
        items = _item_schema(schema, root)
        return [_essential(item, items, root, prose, keys) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        own = property_schema(schema, key, root)
        default = next((b["default"] for b in branches(own, root) if "default" in b), None)
        is_default = item == default and isinstance(item, bool) == isinstance(default, bool)
        if not is_default and not ((*keys, key) in prose and "".join(scalars(item)).strip()):
            kept[key] = _essential(item, own, root, prose, (*keys, key))
    return kept


def _item_schema(schema: Any, root: Any) -> dict[str, Any]:
    return {"anyOf": [branch.get("items") for branch in branches(schema, root)]}


def _kind_by_name(name: str) -> Kind | None:
    """The first verb decides, unless another is joined to it, as in `get_or_create`."""
    server, _, own = name.rpartition("__")
    if server and (kind := _kind_by_name(own)):
        return kind
    words = _words(name).split()
    joined = [after for word, after in pairwise(words) if word in ("and", "or")]
    if _any(_WRITES, joined) or re.search(r"\bcheck (?:in|out)\b", " ".join(words)):
        return Kind.WRITE
    for at, word in enumerate(words):
        if _READS.fullmatch(word):
            edited = _ALSO_NOUNS.fullmatch(word) and _any(_EDITS, words[at:])
            return Kind.WRITE if edited else Kind.READ
        if _WRITES.fullmatch(word):
            return Kind.WRITE
    return Kind.READ if len(words) == 1 and _any(_READ_NOUNS, words) else None


def _kind_by_description(description: str) -> Kind | None:
    opening = "".join(_words(description).split()[:1])
    verbs = opening, opening.removesuffix("s"), opening.removesuffix("es")
    if _any(_READS, verbs):
        return Kind.READ
    return Kind.WRITE if _any(_WRITES, verbs) and not _any(_VAGUE, verbs) else None


def _is_ambiguous(name: str) -> bool:
    """Whether either end may be the noun, as in `refund_status` and `order_check`."""
    words = _words(name).split()
    return not _any(_READS, words[:1]) and any(_any(p, words[-1:]) for p in (_READS, _READ_NOUNS))


def _any(pattern: re.Pattern[str], words: Iterable[str]) -> bool:
    return any(map(pattern.fullmatch, words))


def _words(text: str) -> str:
    return " ".join(_WORD.findall(text)).lower()


def _gives_result(after: Message | None) -> bool:
    return after is not None and after.role == "user" and bool(_RESULT.match(after.content))
