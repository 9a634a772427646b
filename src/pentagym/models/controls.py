"""A call under an agent's controls: stop sequences, a choice of tool, a response format."""

from dataclasses import dataclass, replace

from pentagym.core import jsonio
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.messages import Message
from pentagym.models.protocols import ChatModel, Completion, Request

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4


class Unsupported(Exception):
    """The model cannot do what the agent asked for. The message names the parameter."""


@dataclass(frozen=True, slots=True)
class Stopped(Completion):
    """A completion that ended at one of the agent's stop sequences."""

    sequence: str = ""


async def complete_with(model: ChatModel, request: Request, controls: Controls) -> Completion:
    """A model that has `complete_with` sees to the controls itself. For others it is done here."""
    if own := getattr(model, "complete_with", None):
        completion: Completion = await own(request, controls)
        return completion
    if controls == NO_CONTROLS:
        return await model.complete(request)
    if controls.tool_choice == "required":
        raise Unsupported("this model cannot be forced to call a tool: tool_choice must be auto")
    if controls.json_format is not None:
        raise Unsupported("this model cannot be held to a response format (JSON mode or a schema)")
    if controls.tool_choice == "none":
        request = replace(request, tools=())
    completion = cut_at_stop(await model.complete(request), controls.stop)
    if not controls.parallel_calls and len(calls := completion.reply.tool_calls) > 1:
        return replace(completion, reply=replace(completion.reply, tool_calls=calls[:1]))
    return completion


def cut_at_stop(completion: Completion, stops: tuple[str, ...]) -> Completion:
    """The reply as it would be had the model stopped. Calls follow the text, so they go too."""
    reply = completion.reply
    found = [(at + len(stop), at, stop) for stop in stops if (at := reply.content.find(stop)) >= 0]
    if not found:
        return completion
    _, at, stop = min(found)
    reply = replace(reply, content=reply.content[:at], tool_calls=())
    return Stopped(reply, "end", completion.usage, completion.tokens, stop)


async def count_tokens(model: ChatModel, request: Request) -> int:
    """The prompt's length by the model's own `count_tokens` or renderer, or else an estimate."""
    if own := getattr(model, "count_tokens", None):
        return int(await own(request))
    if renderer := getattr(model, "renderer", None):
        return len(renderer.prompt_ids(request.messages, request.tools))
    return estimate_prompt(request)


def estimate_prompt(request: Request) -> int:
    specs = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
    tools = len(jsonio.dumps(specs)) // _BYTES_PER_TOKEN if specs else 0
    return tools + sum(map(estimate_message, request.messages))


def estimate_message(message: Message) -> int:
    calls = "".join(call.name + call.arguments for call in message.tool_calls)
    size = len((message.reasoning + message.content + calls).encode(errors="surrogatepass"))
    return _TOKENS_PER_MESSAGE + size // _BYTES_PER_TOKEN
