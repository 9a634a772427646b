"""The chat template that is saved with a trained model, so that servers show it training's prompts.

The renderer rewrites a conversation before the model's own template sees it, and never rewrites
the past. A server only runs the template. So the saved one does the same in Jinja, around the
model's own. It keeps to what llama.cpp's Jinja has, and it never loops over a message's content,
which would make vLLM pass lists for strings.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pentagym.core.errors import Failure, InputError
from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.models.templates.arguments import argument_names, template_args_of, with_template_args
from pentagym.models.templates.chat_template import (
    CALL,
    OWN_END,
    OWN_START,
    TOOLS,
    USER,
    ChatTemplate,
    call_and_result,
    own_template,
)
from pentagym.models.templates.dropped_system import dropped_system
from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.replies import plain_instructions
from pentagym.models.templates.syntax.markup import shared_start

_MARK = "Qx4reply"

# What `Renderer._prepare` does.
_FIT = r"""
{%- macro text_of(content) %}
  {%- if content is string %}{{- content }}
  {%- elif content %}{{- content | selectattr('text') | map(attribute='text') | join('') }}
  {%- endif %}
{%- endmacro %}
{%- macro has_media(content) %}
  {%- if content and content is not string
    and content | rejectattr('type', 'equalto', 'text') | list %}{{- 'yes' }}
  {%- endif %}
{%- endmacro %}
{%- macro joined(first, separator, second) %}
  {{- first ~ (separator if first and second else '') ~ second }}
{%- endmacro %}
{%- macro reply_text(turn) %}
  {{- text_of(turn.content) }}
  {%- for each in turn.tool_calls or [] %}
    {%- set given = each.function.arguments or {} %}
    {{- '\n' if text_of(turn.content) or not loop.first else '' }}
    {{- '<tool_call>{"name": ' ~ (each.function.name | tojson) ~ ', "arguments": ' }}
    {{- (given if given is string else given | tojson) ~ '}</tool_call>' }}
  {%- endfor %}
{%- endmacro %}
{%- set fit = namespace(given=messages, turns=[], parts=[], specs=[], listed='', role='') %}
{%- if trained.dropped and messages | length > 1 and messages[1].role == 'user'
  and messages[0].role in ['system', 'developer'] and not has_media(messages[0].content)
  and text_of(messages[0].content) == trained.dropped %}
  {%- set fit.given = messages[1:] %}
{%- endif %}
{%- for offered in tools or [] %}
  {%- set spec = offered.function or offered %}
  {%- set spec = {
    'name': spec.name,
    'description': spec.description or '',
    'parameters': spec.parameters or {'type': 'object', 'properties': {} }
  } %}
  {%- if trained.plain %}{%- set fit.listed = fit.listed ~ '\n' ~ (spec | tojson) %}
  {%- else %}{%- set fit.specs = fit.specs + [{'type': 'function', 'function': spec}] %}
  {%- endif %}
{%- endfor %}
{%- if fit.listed %}
  {%- set listing = trained.heading ~ fit.listed ~ '\n' ~ trained.usage %}
  {%- if fit.given and fit.given[0].role == 'system' %}
    {%- set told = fit.given[0].content %}
    {%- set listing = told + [{'type': 'text', 'text': '\n\n' ~ listing}]
      if has_media(told) else joined(text_of(told), '\n\n', listing) %}
    {%- set fit.given = fit.given[1:] %}
  {%- endif %}
  {%- set fit.given = [{'role': 'system', 'content': listing}] + fit.given %}
{%- endif %}
{%- for turn in fit.given %}
  {%- set said = text_of(turn.content) %}
  {%- set thought = turn.reasoning_content %}
  {%- set media = turn.role != 'assistant' and has_media(turn.content) %}
  {%- if media and turn.role == 'tool' and trained.plain %}
    {%- set fit.parts = [{'role': 'user', 'content': [{'type': 'text', 'text': '<tool_response>'}]
      + turn.content + [{'type': 'text', 'text': '</tool_response>'}]}] %}
  {%- elif media and turn.role == 'system' and not trained.system_role %}
    {%- set fit.parts = [{'role': 'user', 'content': turn.content}] %}
  {%- elif media %}{%- set fit.parts = [turn] %}
  {%- elif turn.role == 'system' and not trained.system_role %}
    {%- set fit.parts = [{'role': 'user', 'content': said}] %}
  {%- elif turn.role == 'tool' and trained.plain %}
    {%- set said = '<tool_response>' ~ said ~ '</tool_response>' %}
    {%- set fit.parts = [{'role': 'user', 'content': said}] %}
  {%- elif turn.role == 'assistant' and (trained.plain or not (said or turn.tool_calls)) %}
    {%- set said = reply_text(turn) or ('' if trained.empty_replies else ' ') %}
    {%- set fit.parts = [{'role': 'assistant', 'content': said, 'reasoning_content': thought}] %}
  {%- elif turn.tool_calls %}
    {%- set fit.parts = [] %}
    {%- if said and not trained.text_beside_calls %}
      {%- set fit.parts = [{'role': 'assistant', 'content': said}] %}
    {%- endif %}
    {%- if trained.parallel_calls and turn.content is string and not fit.parts %}
      {%- set fit.parts = [turn] %}
    {%- else %}
      {%- set beside = '' if fit.parts else said %}
      {%- set size = (turn.tool_calls | length) if trained.parallel_calls else 1 %}
      {%- for first in range(0, turn.tool_calls | length, size) %}
        {%- set fit.parts = fit.parts + [{
          'role': 'assistant',
          'content': beside if loop.first else '',
          'reasoning_content': thought,
          'tool_calls': turn.tool_calls[first:first + size]
        }] %}
      {%- endfor %}
    {%- endif %}
  {%- elif trained.plain %}{%- set fit.parts = [{'role': turn.role, 'content': said}] %}
  {%- else %}{%- set fit.parts = [turn] %}
  {%- endif %}
  {%- set users = fit.turns and fit.turns[-1].role == 'user' and fit.parts[0].role == 'user' %}
  {%- if users and (turn.role != 'user' or fit.role != 'user') %}
    {%- set separator = '\n' if fit.role == 'tool' and turn.role == 'tool' else '\n\n' %}
    {%- set before = fit.turns[-1].content %}
    {%- set both = joined(text_of(before), separator, said) %}
    {%- if media or has_media(before) %}
      {%- set lead = before if has_media(before) else [{'type': 'text', 'text': text_of(before)}] %}
      {%- set rest = fit.parts[0].content if media else [{'type': 'text', 'text': said}] %}
      {%- set both = lead + [{'type': 'text', 'text': separator}] + rest %}
    {%- endif %}
    {%- set fit.turns = fit.turns[:-1] + [{'role': 'user', 'content': both}] %}
  {%- else %}{%- set fit.turns = fit.turns + fit.parts %}
  {%- endif %}
  {%- set fit.role = turn.role %}
{%- endfor %}
{%- set tools = fit.specs or none %}
{%- set messages = fit.turns %}
"""

# What `Renderer.reply_ids` and `continuation_ids` do, for a template that rewrites the past.
_OPEN_MACRO = "{%- macro own(messages, tools, add_generation_prompt) %}"
_TURN_BY_TURN = r"""
{%- endmacro %}
{%- macro inputs(last_reply, until, prompt) %}
  {%- if last_reply %}
    {%- set made = fit.turns[last_reply].tool_calls %}
    {%- set marked = made and {'id': made[-1].id, 'type': 'function', 'function': {
      'name': made[-1].function.name, 'arguments': {'x': trained.mark}
    } } %}
    {%- set stand_in = {'role': 'assistant', 'content': '', 'tool_calls': made[:-1] + [marked]}
      if made else {'role': 'assistant', 'content': trained.mark} %}
    {%- set chat = fit.turns[:last_reply] + [stand_in] + fit.turns[last_reply + 1:until] %}
    {%- set after = own(chat, tools, prompt).split(trained.mark)[1] %}
    {%- set end = trained.call_stop if made else trained.turn_end %}
    {{- after.split(end)[1:] | join(end) }}
  {%- else %}{{- own(fit.turns[:until], tools, prompt) }}
  {%- endif %}
{%- endmacro %}
{%- macro written(said, made, thought, answered) %}
  {%- set turn = {'role': 'assistant', 'content': said, 'tool_calls': made}
    if made else {'role': 'assistant', 'content': said} %}
  {%- set thinking = {'role': 'assistant', 'content': said, 'tool_calls': made,
    'reasoning_content': thought, 'thinking': thought} if made
    else {'role': 'assistant', 'content': said,
    'reasoning_content': thought, 'thinking': thought} %}
  {%- set chat = [{'role': 'user', 'content': trained.mark}, thinking if thought else turn] %}
  {%- set results = namespace(turns=[]) %}
  {%- for each in (made if made and answered else []) %}
    {%- set results.turns = results.turns + [
      {'role': 'tool', 'content': 'result', 'tool_call_id': each.id, 'name': each.function.name}
    ] %}
  {%- endfor %}
  {{- own(chat + results.turns, tools, false).split(trained.mark)[1] }}
{%- endmacro %}
{%- macro until_stop(text) %}
  {{- text.split(trained.stop)[0].split(trained.call_stop)[0] }}
{%- endmacro %}
{%- macro without(text, tag) %}
  {%- set found = tag.strip() and text.lstrip().startswith(tag.strip()) %}
  {{- text.lstrip()[tag.strip() | length:].lstrip() if found else text }}
{%- endmacro %}
{%- set past = namespace(reply=0) %}
{%- for turn in fit.turns %}
  {%- if turn.role == 'assistant' and not loop.first %}
    {%- set shown = inputs(past.reply, loop.index0, true) %}
    {{- shown }}
    {%- set opened = trained.opening != '' and shown.rstrip().endswith(trained.opening.strip()) %}
    {%- set closed = trained.closes and shown.rstrip().endswith(trained.closing.strip()) %}
    {%- set thought = (turn.reasoning_content or '') if trained.thinks and not closed else '' %}
    {%- set said = text_of(turn.content) %}
    {%- set moved = said if turn.tool_calls and trained.moves_text else '' %}
    {%- set whole = written('' if moved else said, turn.tool_calls, thought, false) %}
    {%- set rest = until_stop(whole[trained.prompt | length:]) %}
    {%- if whole.startswith(trained.prompt) and opened == trained.opens and not moved
      and not trained.wrapper[0]
      and (not thought or thought.strip() in rest)
      and (not opened or trained.closing.strip() in rest) %}
      {{- rest }}
    {%- else %}
      {%- set reasons = thought or (trained.wrapper[0] and not closed) %}
      {{- trained.opening if reasons and not opened else '' }}
      {{- thought ~ trained.closing if reasons or opened else '' }}
      {%- set whole = written('' if moved else said, turn.tool_calls, '', true) %}
      {%- set header = trained.call_header if turn.tool_calls else trained.header %}
      {%- set header = trained.prompt if whole.startswith(trained.prompt) else header %}
      {%- set body = without(without(whole[header | length:], trained.opening), trained.closing) %}
      {{- trained.wrapper[0] ~ moved ~ until_stop(body) ~ trained.wrapper[1] }}
    {%- endif %}
    {{- trained.call_stop if turn.tool_calls else trained.stop }}
    {%- set past.reply = loop.index0 %}
  {%- endif %}
{%- endfor %}
{{- inputs(past.reply, fit.turns | length, add_generation_prompt) }}
"""


@dataclass(frozen=True, slots=True)
class ServingTemplate:
    tokenizer: Any
    """A copy of the model's, with the template."""
    exact: bool
    """Whether it gave training's prompts for the conversations that it was tried on."""

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> str:
        """The prompt that a server would make. Raises Failure."""
        return ChatTemplate(self.tokenizer, as_saved=True).render(messages, tools)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


def serving_template(renderer: Renderer) -> ServingTemplate:
    tokenizers = copy(renderer.tokenizer), copy(renderer.tokenizer)
    for tokenizer, source in zip(tokenizers, _sources(renderer), strict=True):
        tokenizer.chat_template = source
        if _gives_training_prompts(renderer, ChatTemplate(tokenizer, as_saved=True)):
            return ServingTemplate(tokenizer, exact=True)
    logging.getLogger("pentagym").warning(
        "No chat template that Pentagym can write gives all the prompts that %s is trained on. "
        "Serve it with `pentagym gateway`, or evaluate it on the server that you use.",
        renderer.tokenizer.name_or_path or "this model",
    )
    return ServingTemplate(tokenizers[0], exact=False)


def training_prompt(
    renderer: Renderer, messages: Sequence[Message], tools: Sequence[ToolSpec]
) -> list[int]:
    """The prompt after `messages`, had the model written each of their replies in turn."""
    replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
    ends = [*replies, len(messages)]
    ids = renderer.prompt_ids(messages[: ends[0]], tools)
    for at, end in zip(replies, ends[1:], strict=True):
        ids += renderer.reply_ids(messages[at], tools, ids)
        ids += renderer.continuation_ids(messages[:end], tools, at + 1, ids[-1])
    return ids


def _sources(renderer: Renderer) -> Iterator[str]:
    """The simpler first. The second renders the model's own template twice for each turn."""
    traits, own = renderer.traits, OWN_START + _one_source(renderer.tokenizer) + OWN_END
    own = _thinking_as_trained(renderer.tokenizer) + traits.prelude + own
    heading, usage = plain_instructions([]).split("\n", 1)
    settings: dict[str, object] = {
        "plain": traits.tool_format is None and not traits.unreadable_tools,
        "system_role": traits.system_role,
        "parallel_calls": traits.parallel_calls,
        "text_beside_calls": traits.text_beside_calls,
        "empty_replies": traits.empty_replies,
        "dropped": dropped_system(renderer.tokenizer) or "",
    }
    settings |= {"heading": heading, "usage": usage} if settings["plain"] else {}
    yield _header(settings) + _FIT + own

    template = ChatTemplate(renderer.tokenizer)
    answered, prompt = template.reply_and_prompt([Message("assistant", "Y")])
    called = template.attempt([USER, *call_and_result(CALL)], TOOLS).partition(USER.content)[2]
    markup, stop = traits.reasoning, renderer.decode([traits.end_id])
    settings |= {
        "mark": _MARK,
        "stop": stop,
        "call_stop": renderer.decode([traits.call_end_id]),
        "turn_end": traits.closing or stop,
        "prompt": prompt,
        "header": shared_start(answered, prompt),
        "call_header": shared_start(called, prompt),
        "opening": markup.opening,
        "closing": markup.closing,
        "wrapper": [markup.text_opening, markup.text_closing] if markup.unwritten else ["", ""],
        "opens": markup.is_open(prompt),
        "closes": markup.is_closed(markup.closing),
        "thinks": traits.thinks,
        "moves_text": traits.moves_text,
    }
    yield _header(settings) + _FIT + _OPEN_MACRO + own + _TURN_BY_TURN


def _thinking_as_trained(tokenizer: Any) -> str:
    """llama.cpp passes `enable_thinking`, as true, also to a model that was trained without it."""
    name, chat = "enable_thinking", [Message("user", "Why?")]
    if name not in argument_names(tokenizer) or name in template_args_of(tokenizer):
        return ""
    thinking = with_template_args(tokenizer, {name: True})
    same = ChatTemplate(thinking).attempt(chat) == ChatTemplate(tokenizer).attempt(chat)
    return "" if same else f"{{%- set {name} = undefined %}}"


def _header(settings: dict[str, object]) -> str:
    note = "{#- Written by Pentagym: it gives the prompts that this model was trained on. #}\n"
    return note + "{%- set trained = " + json.dumps(settings, ensure_ascii=False) + " %}"


def _one_source(tokenizer: Any) -> str:
    """Jinja drops a template's last newline. With tools, transformers picks `tool_use`."""
    source = own_template(tokenizer)
    if isinstance(source, str):
        return source.removesuffix("\n")
    default = source["default"].removesuffix("\n")
    tool_use = source.get("tool_use", source["default"]).removesuffix("\n")
    # An empty expression keeps a block tag from trimming the white space next to it.
    return "{{ '' }}".join(["{% if tools %}", tool_use, "{% else %}", default, "{% endif %}"])


def _gives_training_prompts(renderer: Renderer, saved: ChatTemplate) -> bool:
    """Texts are compared: a prompt's last token and a reply's first may merge when joined."""
    for messages, tools in _probes(renderer):
        try:
            trained = renderer.decode(training_prompt(renderer, messages, tools))
        except (Failure, InputError):
            continue  # then it cannot be trained on such a conversation either
        served = renderer.tokenizer.encode(saved.attempt(messages, tools), add_special_tokens=False)
        if renderer.decode(served) != trained:
            return False
    return True


def _probes(renderer: Renderer) -> Iterator[tuple[list[Message], list[ToolSpec]]]:
    traits, plain = renderer.traits, renderer.traits.tool_format is None
    tools = [ToolSpec(name, "A tool.", {"type": "object", "properties": {}}) for name in "fg"]
    first, *others = (ToolCall(f"call0000{n}", "f", f'{{"x": {n}}}') for n in range(3))
    user, reply = Message("user", "Why?"), Message("assistant", "So.", reasoning="Hm.")
    again = Message("user", "And then?")
    yield [user, reply, again], []
    yield [user, reply, again], tools
    yield [user, *call_and_result(first)], tools
    if dropped := dropped_system(renderer.tokenizer):
        yield from (([Message("system", dropped), user, reply, again], t) for t in ([], tools))
    yield (
        [
            Message("system", "Be brief."),
            user,
            *call_and_result(first),
            reply,
            again,
            *call_and_result(
                *others[: 2 if plain or traits.parallel_calls else 1],
                content="Wait." if plain or traits.text_beside_calls else "",
            ),
        ],
        tools,
    )
