"""Find what looks like a message, a tool call, a tool result or a score in a row of any format.

It shares no code with the readers, so that what they overlook is still seen here.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from pentagym.traces.records import Json
from pentagym.traces.shapes.values import decoded

MESSAGE, REASONING, CALL, RESULT, SCORE = (
    "message",
    "reasoning",
    "tool call",
    "tool result",
    "score",
)

IMAGE = "image"
"""Its value is its part's type, as the bytes are not compared."""

BESIDE = "in a field beside a message's content"
"""In place of the role, for prose that is seldom sent to the model."""

CONTEXT = "in a field beside a prompt that does not quote it. If the model saw it, add it there"
"""In place of the role, for passages that were probably sent with a prompt given as text."""

FieldPath = tuple[Any, ...]
"""Empty for the row, else a parent's path and a key. It is spelt out only for what was dropped."""


class Item(NamedTuple):
    kind: str
    path: FieldPath
    value: Any
    name: str = ""
    """Of a tool or a score. For a message, its role if that is known."""
    message: FieldPath | None = None
    """The path of the message that it is part of."""
    group: str = ""
    """In a row of several traces, the id of the one that it is in."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Keys are compared in lower case, without underscores and hyphens.
_TYPED_SPEAKERS = _words("human ai system tool user assistant")
_BODIES = _words("content contents parts text value message blocks refusal")
_THOUGHTS = _words("reasoning reasoningcontent thinking thought thoughts summary reasoningtext")
_TOOL_NAMES = ("name", "toolName", "tool_name", "function_name")
_ARGUMENTS = ("arguments", "args", "input", "action")
_RESULTS = ("content", "output", "result", "response", "value")
_RESULT_KEYS = _words("functionresponse toolresult")
_RESULT_ATTRIBUTES = _words("gen_ai.tool.call.result ai.toolCall.result")
_CALL_KEYS = _words("toolcalls functioncall tooluse")
_SAID = _BODIES | _CALL_KEYS
_STREAMED = _words("delta contentblock")
_PROMPTS = dict.fromkeys(_words("system systemprompt systeminstruction instructions"), "system")
_PROMPTS |= {"prompt": "user", "userprompt": "user"}
_PROMPTS |= dict.fromkeys(_words("completion chosen rejected"), "assistant")
_CONTEXTS = _words("context contexts retrievedcontext retrievedcontexts documents passages history")
_SCORES = _words("scores rewards feedback feedbackstats")
_SETTINGS = _words(
    "tools functions tooldefinitions tooldefs oaitools availabletools toolconfig toolchoice schema "
    "parameters inputschema responseformat responseschema jsonschema serialized usage logprobs "
    "usagemetadata annotations citations citation providermetadata provideroptions providerdetails "
    "providerspecificfields responsemetadata cachecontrol groundingmetadata reasoningdetails"
)
_LABELS = _words(
    "role from speaker type kind partkind name toolname functionname model modelname status state "
    "object provider api phase channel source format signature thoughtsignature encryptedcontent "
    "redactedcontent finishreason stopreason stopsequence timestamp time created createdat error "
    "metadata servicetier mimetype mediatype title description view approval caller"
)
_SCORE = re.compile(r"(is|was)?(reward|score|success(ful)?|(re)?solved|passed|correct|rating)")
_MEDIA = re.compile(
    r"image|audio|video|file|document|blob|uri|binary|inline_?data|redacted|screenshot|^media$",
    re.I,
)
_RESULT_TYPE = re.compile(r"(tool|function|call).*(result|output|response|return)$", re.I)
_CALL_TYPE = re.compile(r"(tool|function).?(use|call)$|_call$", re.I)
_INDEXED = re.compile(
    r"(.*(?:prompt|completion|messages))\.(\d+)\.(?:.*\.)?(content|text|arguments)"
)
_PAYLOAD = re.compile(
    r"(^|[._])(inputs?|outputs?|text|arguments|delta)($|[._])|UseResult|\.result$"
)
_PROSE = re.compile(r"[^\W\d]\W{0,3}\s|[^\x00-\x7f]")
_DEEPEST, _LONGEST_NAME = 40, 200
_SHORTEST_PASSAGE = 20


def find_items(row: Any, groups: Collection[str] = ()) -> list[Item]:
    """`groups` are the ids of the row's traces, if it has several."""
    finder = _Finder(groups)
    finder.search(row, (), "", _DEEPEST)
    return finder.items


def spelt(path: FieldPath) -> str:
    keys = []
    while path:
        path, key = path
        keys.append(f"[{key}]" if isinstance(key, int) else f".{str(key)[:60]}")
    return "".join(reversed(keys)).removeprefix(".")


def leaves(value: Any, labels: bool = False, depth: int = _DEEPEST) -> Iterator[str]:
    """The texts and numbers in a value. Without `labels`, not its ids, types and the like."""
    inner = decoded(value)
    if isinstance(value, str) and (labels or inner is value):
        yield value
    if isinstance(inner, dict) and depth:
        if labels or not (_is_media(inner) or _is_untyped_media(inner)):
            for key, member in inner.items():
                if labels or not _is_label(key):
                    yield from leaves(member, labels, depth - 1)
    elif isinstance(inner, list | tuple) and depth:
        for member in inner:
            yield from leaves(member, labels, depth - 1)
    elif type(inner) is int:
        yield str(inner)


class _Finder:
    def __init__(self, groups: Collection[str]) -> None:
        self.items: list[Item] = []
        self._groups, self._group = groups, ""
        self._message: FieldPath | None = None

    def search(self, value: Any, path: FieldPath, key: str, depth: int) -> None:
        """Look through what is not known to be part of a message."""
        inner = decoded(value) if type(value) is str else value
        if not depth:
            return
        if type(inner) is dict:
            self._object(inner, path, key, depth - 1)
        elif type(inner) is list and inner and type(inner[0]) not in (int, float):
            self._list(inner, path, key, depth - 1)
        elif type(value) is str and key in _PROMPTS and self._message is None:
            self._add(MESSAGE, path, value, _PROMPTS[key])

    def _list(self, values: list[Any], path: FieldPath, key: str, depth: int) -> None:
        if all(type(pair) is dict and "key" in pair and "value" in pair for pair in values):
            attributes = {str(pair["key"]): _otlp(pair["value"]) for pair in values}
            self._object(attributes, path, key, depth)
            return
        of_messages = any(
            type(one) is dict and (_speaker(one) or _is_item(one)) for one in values[:3]
        )
        for at, value in enumerate(values):
            if of_messages and type(value) is dict:
                self._read_message(value, (path, at), depth)
            else:
                self.search(value, (path, at), key, depth)

    def _object(self, raw: Json, path: FieldPath, key: str, depth: int) -> None:
        if self._groups:
            named = (*raw.values(), *(c.values() if type(c := raw.get("context")) is dict else ()))
            self._group = next(
                (v for v in named if type(v) is str and v in self._groups), self._group
            )
        if _speaker(raw) or _is_item(raw):
            self._read_message(raw, path, depth)
        elif key in _STREAMED:
            self._read_message(raw, path, depth, ((), "stream"))
        elif key in _SCORES:
            self._scores(raw, path)
        elif not self._tool_use(raw, path, key):
            if raw.get("type") in ("text", "output_text") and type(raw.get("text")) is str:
                self._add(MESSAGE, (path, "text"), raw["text"])
                return
            for name, value in raw.items():
                if name == "output.value" and raw.get("openinference.span.kind") == "TOOL":
                    self._add(RESULT, (path, name), value)
                elif _folded(name) in _CONTEXTS and _is_passage(raw, name):
                    self._add(MESSAGE, (path, name), value, CONTEXT)
                elif value is not None:
                    self._field(name, value, path, depth)

    def _field(self, name: str, value: Any, parent: FieldPath, depth: int) -> None:
        key = _folded(name)
        if key in _SETTINGS:
            return
        if type(value) not in (dict, list) and _is_score(key):
            self._add(SCORE, (parent, name), value, name)
        elif name in _RESULT_ATTRIBUTES:
            self._add(RESULT, (parent, name), value)
        elif (
            type(value) is str
            and "." in key
            and (match := _INDEXED.fullmatch(name[:_LONGEST_NAME]))
        ):
            outer, self._message = self._message, ((parent, match[1]), int(match[2]))
            self._add(CALL if match[3] == "arguments" else MESSAGE, (parent, name), value)
            self._message = outer
        elif type(value) in (str, dict, list):
            self.search(value, (parent, name), key, depth)

    def _read_message(self, raw: Json, path: FieldPath, depth: int, of: FieldPath = ()) -> None:
        """`of` stands for the message that several chunks make up."""
        outer, self._message = self._message, of or path
        role, content = raw.get("role"), raw.get("content")
        if type(content) is str and type(role) is str and len(raw) == 2:  # most are
            self._add(RESULT if role == "tool" else MESSAGE, (path, "content"), content, role)
        else:
            self._part(raw, path, "", RESULT if _speaker(raw) == "tool" else MESSAGE, depth)
        self._message = outer

    def _part(self, raw: Json, path: FieldPath, key: str, kind: str, depth: int) -> None:
        """A message, or a part of one. If it has no known field for its text, any may hold it."""
        if self._ui_tool(raw, path):
            return
        if _is_media(raw) and "image" in raw["type"]:
            self._add(IMAGE, path, raw["type"])
        if _is_media(raw) or (not _speaker(raw) and self._tool_use(raw, path, key)):
            return
        if (
            raw.get("thought") is True
            or _folded(str(raw.get("type") or raw.get("part_kind"))) in _THOUGHTS
        ):
            kind = REASONING
        has_body = any(value and _folded(name) in _SAID for name, value in raw.items())
        for name, value in raw.items():
            folded = _folded(name)
            is_body = folded in _BODIES or (name in _RESULTS and not has_body)
            if _is_score(folded) and type(value) not in (dict, list):
                self._add(SCORE, (path, name), value, name)
            elif not value or _is_label(name):
                continue
            elif folded in _THOUGHTS:
                self._body(value, (path, name), folded, REASONING, depth)
            elif kind == RESULT and is_body and not _has_parts(value):
                self._add(RESULT, (path, name), value)
            elif folded in _BODIES or folded in _CALL_KEYS or folded in _RESULT_KEYS:
                self._body(value, (path, name), folded, kind, depth)
            elif _MEDIA.search(folded) or has_body:
                found = len(self.items)
                self.search(value, (path, name), folded, depth)
                if found == len(self.items) and _speaker(raw) and not _MEDIA.search(folded):
                    self._beside(value, (path, name))
            elif type(value) is not str or _PROSE.search(value):
                self._body(value, (path, name), folded, kind, depth)

    def _beside(self, value: Any, path: FieldPath) -> None:
        if any(leaf.count(" ") > 2 for leaf in leaves(value)):
            self._add(MESSAGE, path, value, BESIDE)

    def _body(self, value: Any, path: FieldPath, key: str, kind: str, depth: int) -> None:
        if type(value) is str and key in _CALL_KEYS:
            value = decoded(value)
        if type(value) is str:
            self._add(kind, path, value)
        elif type(value) is dict and depth:
            self._part(value, path, key, kind, depth - 1)
        elif type(value) is list and depth:
            for at, part in enumerate(value):
                self._body(part, (path, at), key, kind, depth - 1)

    def _tool_use(self, raw: Json, path: FieldPath, key: str) -> bool:
        """Add the object if it is a call or a result, and say whether it was."""
        kind = kind if type(kind := raw.get("type") or raw.get("part_kind")) is str else ""
        if key in _RESULT_KEYS or _is_type(_RESULT_TYPE, kind):
            result = _payload(raw, _RESULTS)
            for part in result if _has_parts(result) else [result]:
                is_image = type(part) is dict and _is_media(part) and "image" in part["type"]
                self._add(IMAGE if is_image else RESULT, path, part["type"] if is_image else part)
            self._rest(raw, path, result)
            return True
        # A span's type may be that of a call, too.
        typed = _is_type(_CALL_TYPE, kind) and (self._message is not None or "call_id" in raw)
        has_arguments = "arguments" in raw or (self._message is not None and "args" in raw)
        if not (typed or key in _CALL_KEYS or has_arguments):
            return False
        call = inner if type(inner := raw.get("function") or raw.get("custom")) is dict else raw
        name = next((call[field] for field in _TOOL_NAMES if type(call.get(field)) is str), "")
        if not name and key not in _CALL_KEYS and self._message is None:
            return False
        self._add(CALL, path, arguments := _payload(call, _ARGUMENTS), name)
        self._rest(call, path, arguments)
        return True

    def _ui_tool(self, raw: Json, path: FieldPath) -> bool:
        """Some parts hold a call together with its result."""
        if "state" not in raw or "toolCallId" not in raw:
            return False
        self._add(CALL, path, raw.get("input", raw.get("args")))
        self._rest(raw, path, raw.get("input", raw.get("args")))
        return True

    def _rest(self, raw: Json, path: FieldPath, taken: Any) -> None:
        """In a message, a call may hold its result, and a result may have several fields."""
        for name, value in raw.items() if self._message is not None else ():
            if value and value is not taken and not _is_label(name):
                is_result = name in _RESULTS and type(value) is not bool
                if is_result or any(map(_PROSE.search, leaves(value))):
                    self._add(RESULT, (path, name), value)

    def _scores(self, raw: Json, path: FieldPath) -> None:
        name = raw.get("name") or raw.get("key")
        if type(name) is str:
            self._add(SCORE, path, raw.get("score", raw.get("value")), name)
            return
        for name, value in raw.items():
            if type(value) is dict:
                value = next((value[k] for k in ("value", "score", "avg") if k in value), None)
                self._add(SCORE, (path, name), value, name)
            elif type(value) in (int, float, bool):
                self._add(SCORE, (path, name), value, name)

    def _add(self, kind: str, path: FieldPath, value: Any, name: str = "") -> None:
        if kind == SCORE and _is_in_payload(path):
            return
        if (value is not None and value != "") or (kind == CALL and name):
            self.items.append(Item(kind, path, value, name, self._message, self._group))


def _speaker(raw: Json) -> str:
    name = raw.get("role") or raw.get("speaker") or ("value" in raw and raw.get("from"))
    if type(name) is str:
        return name
    kind = raw.get("type")
    return kind if type(kind) is str and kind in _TYPED_SPEAKERS and "content" in raw else ""


def _is_item(raw: Json) -> bool:
    """Whether it is a message without a role: an item of the Responses API, or Pydantic AI's."""
    kind = raw.get("type")
    if type(kind) is not str:
        return type(raw.get("parts")) is list
    if kind == "reasoning":
        return "summary" in raw
    return kind.endswith(("_call", "_call_output")) and ("call_id" in raw or "action" in raw)


def _is_passage(row: Json, name: str) -> bool:
    """Whether the field is prose beside a prompt logged as text. A short text is a label."""
    if type(decoded(row.get("prompt") or row.get("instruction"))) is not str or "messages" in row:
        return False
    if row.keys().isdisjoint(("completion", "response", "output", "chosen")):
        return False
    texts = leaves(row[name])
    if name == "history":  # Alpaca's earlier turns, however short
        return any(texts)
    return any(len(leaf) >= _SHORTEST_PASSAGE and _PROSE.search(leaf) for leaf in texts)


def _is_in_payload(path: FieldPath) -> bool:
    """A `score` or a `success` in what a model or a tool wrote is only data."""
    while path:
        path, key = path
        if isinstance(key, str) and _PAYLOAD.search(key):
            return True
    return False


def _payload(raw: Json, usual: tuple[str, ...]) -> Any:
    for key in (*usual, "tools"):
        if raw.get(key) is not None:
            return raw[key]
    return [value for key, value in raw.items() if value and not _is_label(key)] or None


def _has_parts(value: Any) -> bool:
    return type(value) is list and any(type(part) is dict and "type" in part for part in value)


def _is_media(raw: Json) -> bool:
    return type(kind := raw.get("type")) is str and _is_type(_MEDIA, kind) and "_call" not in kind


def _is_untyped_media(raw: Json) -> bool:
    """Gemini's, and Pydantic AI's."""
    return "inlineData" in raw or "inline_data" in raw or raw.get("kind") == "binary"


def _otlp(value: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    if type(value) is dict and len(value) == 1:
        ((kind, inner),) = value.items()
        if kind in ("arrayValue", "kvlistValue") and type(inner) is dict:
            return [_otlp(member) for member in inner.get("values") or ()]
        if kind.endswith("Value"):
            return inner
    return value


@lru_cache(4096)
def _folded(key: str) -> str:
    return str(key).lower().replace("_", "").replace("-", "")


@lru_cache(4096)
def _is_label(key: str) -> bool:
    folded = _folded(key)
    ends = ("id", "ids", "index", "signature", "fingerprint")
    return folded in _LABELS or folded in _SETTINGS or folded.endswith(ends)


@lru_cache(4096)
def _is_score(folded: str) -> bool:
    return bool(_SCORE.fullmatch(folded))


@lru_cache(4096)
def _is_type(pattern: re.Pattern[str], kind: str) -> bool:
    return bool(pattern.search(kind[:_LONGEST_NAME]))
