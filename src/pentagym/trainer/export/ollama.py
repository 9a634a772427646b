"""Ollama's Modelfile, with the chat template as a Go template.

A prompt is a row of parts (texts, calls, results), with fixed text between each kind of part and
the next. That text is read off the Jinja template's prompts.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise, product

from pentagym.core.dialects.chat import write_tool
from pentagym.core.errors import Failure
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.templates.dropped_system import dropped_system
from pentagym.models.templates.stored.serving import ServingTemplate

_MAX_CONTEXT = 32_768  # Ollama allocates all of it at once
_TOOLS = [ToolSpec(f"Qx4tool{n}", "Qx4about", {"type": "object"}) for n in range(3)]
_SYSTEM, _USER, _TEXT, _CALL, _RESULT, _END = "system", "user", "assistant", "call", "tool", "end"
_FOLLOWERS = {
    _USER: (_TEXT, _CALL, _SYSTEM, _END),
    _SYSTEM: (_USER, _TEXT, _CALL, _END),
    _TEXT: (_USER, _CALL, _SYSTEM),
    _CALL: (_CALL, _RESULT),
    _RESULT: (_RESULT, _TEXT, _CALL, _USER, _SYSTEM, _END),
}
_LEAD_IN = {_RESULT: (_USER, _CALL), _USER: ()}
_ARGUMENTS = '{"x": "Qx4value"}'

# Ollama's own `json` writes no spaces, and escapes <, > and &.
_DEFINITIONS = """\
{{- define "value" }}{{ $type := printf "%T" . }}
{{- if eq $type "string" }}{{ printf "%q" . }}
{{- else if or (eq $type "[]interface {}") (eq $type "[]string") }}[
  {{- range $at, $item := . }}{{ if $at }}, {{ end }}{{ template "value" $item }}{{ end }}]
{{- else if or (eq $type "map[string]interface {}") (eq $type "template.templateArgs") }}
  {{- "{" }}{{ $comma := "" }}{{ range $key, $item := . }}{{ $comma }}{{ $comma = ", " }}
  {{- printf "%q: " $key }}{{ template "value" $item }}{{ end }}{{ "}" }}
{{- else }}{{ json . }}{{ end }}
{{- end }}
{{- define "schema" }}{"type": "object", "properties": {{ "{" }}{{ $comma := "" }}
{{- range $key, $p := .Properties }}{{ $comma }}{{ $comma = ", " }}{{ printf "%q: " $key }}
  {{- if or $p.AnyOf $p.Properties (not $p.Type) }}{{ json $p }}
  {{- else }}{"type": {{ json $p.Type }}
    {{- with $p.Description }}, "description": {{ template "value" . }}{{ end }}
    {{- with $p.Enum }}, "enum": {{ template "value" . }}{{ end }}
    {{- with $p.Items }}, "items": {{ template "value" . }}{{ end }}{{ "}" }}
  {{- end }}
{{- end }}{{ "}" }}
{{- with .Required }}, "required": {{ template "value" . }}{{ end }}{{ "}" }}
{{- end }}"""


def modelfile(
    template: ServingTemplate, tools: Sequence[ToolSpec], weights: str, stop: str, context: int
) -> str | None:
    """None if the prompts have another shape, as where calls are XML or tools come late.

    Ollama drops some of a tool's schema and sorts its keys, so `tools` are written out in full.
    """
    try:
        body = "\n".join([_DEFINITIONS, *_opening(template, tools), *_turns(template, tools)])
    except Failure:
        return None
    settings = {"temperature": 0, "repeat_penalty": 1, "num_ctx": min(context, _MAX_CONTEXT)}
    lines = [f"FROM ./{weights}", f'PARAMETER stop "{stop}"']
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join([*lines, f'TEMPLATE """{body}"""', ""])


def _opening(template: ServingTemplate, tools: Sequence[ToolSpec]) -> Iterator[str]:
    """Up to the first user's text, with or without a system message and tools."""
    given = '(eq (index .Messages 0).Role "system")'
    if dropped := dropped_system(template.tokenizer):
        given += f" (ne (index .Messages 0).Content {_quote(dropped)})"
    yield "{{- $system := and .Messages " + given + " }}"
    for system, offered in product((False, True), repeat=2):
        messages = [Message("system", "Qx4system")] * system + [Message("user", "Qx4user")]
        text = _split(template.render(messages, _TOOLS * offered), "Qx4user")[0]
        yield "{{- if and (%s $system) (%s .Tools) }}" % (_is(system), _is(offered))  # noqa: UP031
        before, *after = _split(text, "Qx4system") if system else [text]
        pieces = [_with_tools(piece, tools) for piece in (before, *after)]
        if offered and not any("range" in piece for piece in pieces):
            raise Failure("The tools are not in the opening.")
        yield "{{- (index .Messages 0).Content }}".join(pieces) + "{{- end }}"


def _with_tools(text: str, tools: Sequence[ToolSpec]) -> str:
    if _TOOLS[0].name not in text:
        return _print(text)
    before, first, second, after = _split(text, *map(_spec, _TOOLS))
    if first != second:
        raise Failure("The tools are not evenly spaced.")
    known = "".join(
        f"{{{{- if and (eq .Name {_quote(tool.name)}) (eq .Description {_quote(tool.description)}) "
        f"(eq (len .Parameters.Properties) {len(tool.parameters.get('properties', {}))}) }}}}"
        f"{_print(_spec(tool))}{{{{- else }}}}\n"
        for tool in tools
    )
    other = (
        '{{- printf "{\\"name\\": %q, \\"description\\": %q, " .Name .Description }}'
        '"parameters": {{ template "schema" .Parameters }}{{ "}" }}'
    )
    return (
        f"{_print(before)}{{{{- range $at, $tool := .Tools }}}}{{{{- if $at }}}}{_print(first)}"
        f"{{{{- end }}}}{{{{- with .Function }}}}\n{known}{other}{'{{- end }}' * (len(tools) + 2)}"
        f"{_print(after)}"
    )


def _turns(template: ServingTemplate, tools: Sequence[ToolSpec]) -> Iterator[str]:
    between, middle = _separators(template)
    tag = between[_USER, _CALL].removeprefix(between[_USER, _TEXT]).strip().partition("{")[0]
    # Ollama takes the tag that it parses calls by from the first text under `if .ToolCalls`.
    yield "{{- if false }}{{ if .ToolCalls }}" + tag.strip() + "{ {{ end }}{{ end }}"

    def before(kind: str) -> str:
        pairs = ((last, text) for (last, then), text in between.items() if then == kind)
        cases = (
            f'{{{{- if eq $last "{last}" }}}}{_print(text)}{{{{- end }}}}\n' for last, text in pairs
        )
        return "".join(cases) + f'{{{{- $last = "{kind}" }}}}'

    yield '{{- $last := "" }}{{ range $at, $message := .Messages }}'
    for role in (_SYSTEM, _USER, _RESULT, _TEXT):
        shown = {_SYSTEM: "$at", _TEXT: "(or .Content (not .ToolCalls))"}.get(role, "true")
        yield f'{{{{- if and (eq .Role "{role}") {shown} }}}}'
        yield before(role) + "{{- .Content }}{{- end }}"
    yield "{{- range .ToolCalls }}" + before(_CALL) + "{{- .Function.Name }}" + _print(middle)
    yield from _arguments(tools)
    yield "{{- end }}{{- end }}" + before(_END)


def _arguments(tools: Sequence[ToolSpec]) -> Iterator[str]:
    """Ollama sorts a call's arguments. A model writes them in the order of their schema."""
    yield '{{- $given := .Function.Arguments }}{{ $name := .Function.Name }}{{ $comma := "" }}{'
    listed = "false"
    for tool in tools:
        keys = list(map(_quote, tool.parameters.get("properties", {})))
        chosen = f"(eq $name {_quote(tool.name)})"
        for key in keys:
            yield _members(f"and {chosen} (eq $key {key})")
        listed += f" (and {chosen} (eq $key {' '.join(keys)}))" if keys else ""
    yield _members(f"not (or {listed})") + '{{ "}" }}'


def _members(condition: str) -> str:
    return (
        "{{- range $key, $item := $given }}{{ if "
        + condition
        + ' }}{{ $comma }}{{ $comma = ", " }}'
        '{{ printf "%q: " $key }}{{ template "value" $item }}{{ end }}{{ end }}'
    )


def _separators(template: ServingTemplate) -> tuple[dict[tuple[str, str], str], str]:
    """The text between each two kinds of part, and that between a call's name and arguments."""
    between: dict[tuple[str, str], str] = {}
    middles = set()
    for last, then in ((last, then) for last, kinds in _FOLLOWERS.items() for then in kinds):
        kinds = [*_LEAD_IN.get(last, (_USER,)), last, then]
        kinds += {_END: [], _CALL: [_RESULT, _END], _TEXT: [_USER, _END]}.get(then, [_END])
        try:
            rest = template.render(_conversation(kinds[:-1]), _TOOLS)
        except Failure:
            if _SYSTEM in kinds:  # many templates take a system message only first
                continue
            raise
        for at, pair in enumerate(pairwise(kinds)):
            rest = _split(rest, f"Qx4part{at}")[1]
            if pair[0] == _CALL:
                middle, rest = _split(rest, _ARGUMENTS)
                middles.add(middle)
            text = rest.partition(f"Qx4part{at + 1}")[0]
            if between.setdefault(pair, text) != text or "Qx4" in text or len(middles) > 1:
                raise Failure("The text between two parts depends on the others.")
    return between, middles.pop()


def _conversation(kinds: Sequence[str]) -> list[Message]:
    messages: list[Message] = []
    for at, kind in enumerate(kinds):
        if kind != _CALL:
            messages.append(Message(kind, f"Qx4part{at}"))
            continue
        reply = messages.pop() if messages[-1].role == "assistant" else Message("assistant")
        call = ToolCall(f"call0000{at}", f"Qx4part{at}", _ARGUMENTS)
        messages.append(Message("assistant", reply.content, (*reply.tool_calls, call)))
    return messages


def _split(text: str, *marks: str) -> list[str]:
    pieces = []
    for mark in marks:
        piece, found, text = text.partition(mark)
        if not found:
            raise Failure(f"The prompt lacks {mark}.")
        pieces.append(piece)
    return [*pieces, text]


def _spec(tool: ToolSpec) -> str:
    return json.dumps(write_tool(tool)["function"], ensure_ascii=False)


def _is(wanted: bool) -> str:
    return "or" if wanted else "not"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _print(text: str) -> str:
    return "{{- " + _quote(text) + " }}"
