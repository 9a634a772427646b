"""Token limits for a model that reasons before it answers."""

import json
from dataclasses import replace
from pathlib import Path

from pentagym.core import defaults
from pentagym.core.errors import ModelFailure
from pentagym.models.protocols import ChatModel, Completion, Request
from pentagym.models.templates.arguments import THINKING_SWITCHES, argument_names
from pentagym.models.templates.renderer import Renderer
from pentagym.models.token_model import TokenModel
from pentagym.runs.index import RUN_FILE, read_run
from pentagym.system.progress import say

# Less than a local model's default, as an endpoint refuses a limit above its own.
_REASONING_TOKENS = 8192


def thinks(model: ChatModel) -> bool:
    """Known only for a model whose prompts are rendered here."""
    return isinstance(model, TokenModel) and model.renderer.traits.thinks


def default_limit(model: ChatModel, for_answer: int | None) -> int | None:
    """The limit for one turn, where the user gave none. None leaves it to the model.

    `for_answer` is a limit that was chosen with only the answer in mind, as an environment's is.
    """
    return max(for_answer or 0, defaults.THINKING_MAX_TOKENS) if thinks(model) else for_answer


def run_limit(model: ChatModel, for_answer: int | None, out: str | Path | None) -> int | None:
    """As `default_limit`, for the run in `out`. One that began with the smaller limit keeps it."""
    limit = default_limit(model, for_answer)
    if limit == for_answer or not isinstance(model, TokenModel):
        return limit
    if out and ((folder := Path(out).expanduser()) / RUN_FILE).is_file():
        earlier, name = read_run(folder).settings, model.describe()["model"]
        if (earlier.get("model"), earlier.get("max_tokens")) == (name, for_answer):
            return for_answer
    replaced = f", not the environment's {for_answer:,}" if for_answer else ""
    say(
        f"This model thinks, so a turn may take {limit:,} tokens{replaced}. --max-tokens sets "
        f"another limit. {how_to_stop_thinking(model.renderer)}"
    )
    return limit


def how_to_stop_thinking(renderer: Renderer) -> str:
    names = argument_names(renderer.tokenizer)
    if switch := next((name for name in THINKING_SWITCHES if name in names), None):
        return f"--template-args '{json.dumps({switch: False})}' turns thinking off."
    if "reasoning_effort" in names:
        return """--template-args '{"reasoning_effort": "low"}' shortens its thinking."""
    return "Its chat template has no switch for thinking."


async def complete_with_reasoning(model: ChatModel, request: Request) -> Completion:
    """For a judge or a simulated user, whose `max_tokens` is meant for the reply alone."""
    return unless_refused(await _with_room_to_reason(model, request))


def unless_refused(completion: Completion) -> Completion:
    """A side model's refusal is no verdict, line or result, nor the policy's fault."""
    if completion.refused:
        raise ModelFailure(f"The model refused to answer: {completion.reply.content!r:.200}")
    return completion


async def _with_room_to_reason(model: ChatModel, request: Request) -> Completion:
    limit = request.sampling.max_tokens
    if limit is None:
        return await model.complete(request)
    first = None if thinks(model) else await model.complete(request)
    if first is not None and not _was_reasoning(first, limit):
        return first
    sampling = replace(request.sampling, max_tokens=limit + _REASONING_TOKENS)
    longer = await model.complete(replace(request, sampling=sampling))
    if first is not None and first.usage is not None and longer.usage is not None:
        return replace(longer, usage=first.usage + longer.usage)
    return longer


def _was_reasoning(completion: Completion, limit: int) -> bool:
    """Whether reasoning used up the limit. A provider that hides it leaves too little text."""
    reply = completion.reply
    hidden = completion.tokens is None and len(reply.content.encode(errors="replace")) < limit
    return completion.stop == "token_limit" and (bool(reply.reasoning) or hidden)
