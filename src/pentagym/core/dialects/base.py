"""What the three API dialects share: the `Dialect` protocol, its records, and field readers."""

import hashlib
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from pentagym.core import jsonio
from pentagym.core.messages import Message, Part, ToolSpec

T = TypeVar("T")

Json = dict[str, Any]
Event = tuple[str | None, Json | str]
"""A server-sent event: its name, if the dialect names them, and its data."""
Counts = tuple[int, int, int, int]
"""The fields of a `Usage`: prompt, completion, cached and cache-write tokens."""

OWN_ID = "pg"
"""It follows the prefix of each id that the gateway makes. Providers' ids are hexadecimal there."""

_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# OpenAI's and OpenRouter's names, then DeepSeek's, then Anthropic's as proxies pass them on.
_CACHE_READS = ("cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens")
_CACHE_WRITES = ("cache_write_tokens", "cache_creation_input_tokens")
_KINDS: dict[type, str] = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True, slots=True)
class Controls:
    """What an agent may ask of a reply, beyond its length and temperature."""

    stop: tuple[str, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None
    """The one tool that must be called."""
    parallel_calls: bool = True
    strict_tools: frozenset[str] = frozenset()
    json_format: Json | None = None
    """Empty for any JSON object; else `schema`, and perhaps `name`, `description` and `strict`."""
    top_p: float | None = None
    hints: Mapping[str, Json] = field(default_factory=dict)
    """By dialect: fields that only tune a reply, for an endpoint that speaks the same one."""


NO_CONTROLS = Controls()


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """An agent's request."""

    model: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    max_tokens: int | None = None
    temperature: float | None = None
    controls: Controls = NO_CONTROLS
    stream: bool = False
    stream_usage: bool = False
    custom_tools: frozenset[str] = frozenset()
    """Those that take free text. In `tools` they are functions with one argument, `input`."""
    namespaces: Mapping[str, str] = field(default_factory=dict)
    """By tool name."""

    def __post_init__(self) -> None:
        if not self.messages:
            raise ValueError("the request holds no messages")
        if self.max_tokens is not None and not 0 < self.max_tokens < 2**31:
            raise ValueError(f"the token limit must be from 1 to {2**31 - 1}")
        names, wanted = [tool.name for tool in self.tools], self.controls.tool_name
        if wanted is not None and wanted not in names:
            raise ValueError(f"tool_choice names {wanted!r}, which is not among the tools")
        if self.controls.tool_choice == "required" and not names:
            raise ValueError("tool_choice demands a call, but there are no tools")


@dataclass(frozen=True, slots=True)
class ApiResponse:
    """The gateway's response to an agent."""

    reply: Message
    stop: Literal["end", "token_limit", "context_limit"]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    stop_sequence: str | None = None


class Problem(NamedTuple):
    """An error for an agent. `code` is OpenAI's code for it, if there is one."""

    status: int
    code: str
    message: str


REFUSAL = "refusal"
"""Our finish reason for a whole reply that the API marks as the model's refusal."""


class Response(NamedTuple):
    """An endpoint's parsed response."""

    reply: Message
    finish_reason: str | None
    """As Chat Completions spells it, if that API has such a reason, or `REFUSAL`."""
    usage: Counts | None
    """None unless the server counted both the prompt and the completion."""


class Dialect(Protocol):
    """Each dialect's module has these. Readers raise ValueError naming what is wrong."""

    NAME: str
    PATH: str
    KEEP_ALIVE: bytes

    def write_request(
        self,
        model: str,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec] = (),
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        controls: Controls = NO_CONTROLS,
    ) -> Json: ...

    def read_request(self, raw: Any) -> ApiRequest: ...

    def without_own_state(self, request: Json) -> Json:
        """The request without what the gateway wrote for another model and a provider refuses."""

    def write_response(self, request: ApiRequest, response: ApiResponse) -> Json: ...

    def read_response(self, raw: Any) -> Response: ...

    def write_error(self, problem: Problem) -> Json: ...

    def write_error_event(self, problem: Problem) -> Event: ...

    def write_model(self, name: str) -> Json: ...

    def write_models(self, name: str) -> Json: ...


def check_fields(raw: Any, known: Collection[str], only: Mapping[str, tuple[Any, ...]]) -> Json:
    """Refuse any field that is neither known nor set to one of the values that `only` allows.

    An unknown field may change what a reply means, so it cannot be ignored.
    """
    if not isinstance(raw, dict):
        raise ValueError("the request must be a JSON object")
    for name, value in raw.items():
        if value is not None and name not in known and value not in only.get(name, ()):
            allowed = f" other than {only[name][0]!r}" if name in only else ""
            raise ValueError(f"the parameter {name!r}{allowed} is not supported")
    return raw


def check_response(raw: Any) -> None:
    if not isinstance(raw, dict):
        raise ValueError("the response is not a JSON object")
    if raw.get("error"):
        raise ValueError("the response holds an error")


def optional(raw: Mapping[str, Any], name: str, kind: type[T]) -> T | None:
    value = raw.get(name)
    if value is not None and type(value) is not kind:
        raise ValueError(f"{name} must be {_KINDS[kind]}")
    return value


def required(raw: Mapping[str, Any], name: str, kind: type[T]) -> T:
    if (value := optional(raw, name, kind)) is None:
        raise ValueError(f"{name} is missing")
    return value


def objects(raw: Mapping[str, Any], name: str) -> list[Json]:
    items = optional(raw, name, list) or []
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name} must be a list of objects")
    return items


def number(raw: Mapping[str, Any], name: str) -> float | None:
    value = raw.get(name)
    if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
        raise ValueError(f"{name} must be a number, 0 or more")
    return value


def stop_sequences(raw: Mapping[str, Any], name: str) -> tuple[str, ...]:
    value = raw.get(name) or []
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or not all(stop and isinstance(stop, str) for stop in stops):
        raise ValueError(f"{name} must be a list of texts that are not empty")
    return tuple(stops)


def hints(dialect: str, raw: Mapping[str, Any], names: Collection[str]) -> dict[str, Json]:
    found = {name: raw[name] for name in names if raw.get(name) is not None}
    return {dialect: found} if found else {}


def strict_names(specs: Sequence[ToolSpec], tools: Sequence[Json]) -> frozenset[str]:
    return frozenset(spec.name for spec, raw in zip(specs, tools, strict=True) if raw.get("strict"))


def present(raw: Json) -> Json:
    """Drop unset fields, as servers refuse nulls."""
    return {name: value for name, value in raw.items() if value is not None}


def token_counts(usage: Any, prompt: str, completion: str) -> Counts | None:
    """Where the prompt's count includes cached tokens, as in both of OpenAI's dialects."""
    counts = (usage.get(prompt), usage.get(completion)) if isinstance(usage, dict) else (-1, -1)
    sent, written = counts
    if type(sent) is not int or type(written) is not int or min(sent, written) < 0:
        return None
    details = usage.get(f"{prompt}_details")
    fields = usage | present(details) if isinstance(details, dict) else usage
    cached = min(sent, first_count(fields, *_CACHE_READS))
    return sent, written, cached, min(sent - cached, first_count(fields, *_CACHE_WRITES))


def first_count(fields: Json, *names: str) -> int:
    """The first of these that is a whole number above 0, or else 0."""
    for name in names:
        if type(count := fields.get(name)) is int and count > 0:
            return count
    return 0


def cache_details(response: ApiResponse) -> Json:
    """The details of the prompt's count, in both of OpenAI's dialects."""
    return {
        "cached_tokens": response.cached_tokens,
        "cache_write_tokens": response.cache_write_tokens,
    }


def arguments_text(arguments: Any) -> str:
    """A call's arguments should be JSON text, but are often given parsed."""
    if isinstance(arguments, str):
        return arguments
    return "" if arguments is None else jsonio.dumps(arguments).decode()


def new_id(prefix: str) -> str:
    return prefix + OWN_ID + os.urandom(12).hex()


def text_with_name(message: Message) -> str:
    """For an API that has no field for who spoke. A model would copy the form of its own turns."""
    named = message.name and message.role == "user"
    return f"{message.name}: {message.content}" if named else message.content


def parts_with_name(message: Message) -> tuple[Part, ...]:
    """As `text_with_name`, for a message with media."""
    if not (message.name and message.role == "user"):
        return message.parts
    return message.with_parts([f"{message.name}: ", *message.parts], "").parts


def refuse_media(message: Message, api: str) -> None:
    """For a role whose messages hold only text in this API."""
    if message.media:
        noun = message.media[0].item.noun
        raise ValueError(f"{api} cannot take {noun} in a message whose role is {message.role}")


def check_reply(reply: Message) -> Message:
    if reply.media:
        raise ValueError(f"the reply holds {reply.media[0].item.noun}, which is not supported")
    return reply


def short_id(id_: str) -> str:
    """An id that strict providers take. A call and its result get the same stand-in."""
    if _PLAIN_ID.fullmatch(id_):
        return id_
    return "call_" + hashlib.sha256(id_.encode(errors="surrogatepass")).hexdigest()[:24]
