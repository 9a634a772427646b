"""Apply a request's controls (stop sequences, tool choice) for a model whose server cannot."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.messages import unsupported_media
from pentagym.models.protocols import Completion, Request


class Unsupported(Exception):
    """The model cannot do what the agent asked for. The message names the parameter."""


class Unconstrained(Unsupported):
    """The model has no constrained decoding, whatever the schema."""


def needs_grammar(controls: Controls) -> bool:
    return controls.tool_choice == "required" or controls.json_format is not None


async def emulate_controls(
    request: Request,
    sample: Callable[[Request], Awaitable[Completion]],
    *,
    grammars: bool = False,
    media: Collection[str] = (),
    remote: bool = False,
) -> Completion:
    """Call `sample` without the request's controls, and apply them to its reply.

    With `grammars`, it is given them, and itself applies a response format or a forced call.
    `media` lists the kinds that it takes, and `remote` says whether it takes them as URLs.
    """
    if request.unsupported:
        raise Unsupported(request.unsupported)
    if what := unsupported_media(request.messages, media, remote=remote):
        raise Unsupported(f"this model cannot take {what}")
    controls = request.controls
    if controls == NO_CONTROLS:
        return await sample(request)
    if controls.tool_choice == "required" and not grammars:
        raise Unconstrained("this model cannot be forced to call a tool: tool_choice must be auto")
    if controls.json_format is not None and not grammars:
        raise Unconstrained(
            "this model cannot be held to a response format (JSON mode or a schema)"
        )
    tools = () if controls.tool_choice == "none" else request.tools
    passed = controls if grammars else NO_CONTROLS
    completion = await sample(replace(request, tools=tools, controls=passed))
    completion = cut_at_stop(completion, controls.stop)
    if not controls.parallel_calls and len(calls := completion.reply.tool_calls) > 1:
        return replace(completion, reply=replace(completion.reply, tool_calls=calls[:1]))
    return completion


def cut_at_stop(completion: Completion, stops: tuple[str, ...]) -> Completion:
    """Cut the reply at the first stop sequence. Tool calls follow the text, so they are cut too."""
    reply = completion.reply
    found = [(at + len(stop), at, stop) for stop in stops if (at := reply.content.find(stop)) >= 0]
    if not found:
        return completion
    _, at, stop = min(found)
    reply = replace(reply, content=reply.content[:at], tool_calls=())
    return replace(completion, reply=reply, stop="end", stop_sequence=stop)
