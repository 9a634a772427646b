"""The two model protocols: a chat model works in messages, a sampler in token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from pentagym.core import jsonio
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.media import Image, Media
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Stop, Tokens, Usage

WHOLE_CONTEXT = 2**31 - 1
"""As `max_tokens` for a sampler: a reply may fill the context."""

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4
# Anthropic's rule, with the size to which it scales an image down. Others bill about as much.
_PIXELS_PER_TOKEN, _TOKENS_PER_IMAGE = 750, 1600


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int | None = None
    """For one turn. None leaves it to the endpoint, or to the local default."""
    temperature: float | None = None
    """0 is greedy. None leaves it to the endpoint, and is 1 locally."""
    seed: int = 0
    """Fixes a local sampler's draws, whatever else shares the batch."""


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """A request as an agent sent it to the gateway."""

    method: str
    path: str
    """What follows /v1, still percent-encoded. For a model call, it tells the dialect."""
    query: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    """Those that a provider acts on, such as `anthropic-beta`. Never the gateway's key."""
    body: bytes = b""


@dataclass(frozen=True, slots=True)
class HttpResponse:
    """A provider's own response, for the gateway to send."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    """Empty if it was written to a `Sink`."""


class Sink(Protocol):
    """The agent's end of a streamed reply. Once it is written to, no other model can answer."""

    async def write(self, head: HttpResponse, data: bytes) -> None:
        """Send the provider's next bytes. Raises ConnectionError if the agent has hung up."""

    async def write_delta(self, delta: Message, model: str) -> None:
        """Send the next piece of the reply's text or reasoning, in the agent's dialect."""


@dataclass(slots=True)
class Request:
    messages: Sequence[Message]
    """The whole conversation."""
    tools: Sequence[ToolSpec] = ()
    sampling: Sampling = Sampling()
    known_ids: Sequence[int] = ()
    """Prompt and sampled ids of the earlier turn that this call continues, if it has any."""
    known_messages: int = 0
    """How many of `messages` those ids stand for. The last of them is that turn's reply."""
    controls: Controls = NO_CONTROLS
    """What an outside agent asked for: stop sequences, a tool choice, a response format."""
    original: HttpRequest | None = field(default=None, repr=False)
    """The agent's own request. A model whose `api` it is in sends that, and not the fields above.

    So a wrapper that changes the messages, tools, sampling or controls must set this to None.
    """
    sink: Sink | None = field(default=None, repr=False)
    """Where a model may write its reply as it arrives. It still returns the whole `Completion`.

    Set it to None for a call whose reply the agent may not get, such as an audit.
    """
    unsupported: str | None = None
    """What a model would miss if it saw only `messages`, `tools` and `controls`, such as a video.

    Those three may then be empty. Only a model that passes `original` on can answer: any other
    raises Unsupported.
    """


@dataclass(slots=True)
class Completion:
    reply: Message
    stop: Stop = "end"
    usage: Usage | None = None
    tokens: Tokens | None = None
    model: str | None = None
    """The name of the model that answered. A wrapper passes on its inner model's."""
    stop_sequence: str | None = None
    """The request's stop sequence that ended the reply. `tokens` may run on past it."""
    refused: bool = False
    """The API marked the reply as a refusal. The policy's is scored as any other reply is."""
    small: bool = False
    """The small model of a hand-over answered."""
    weight: float = 1.0
    """For a hand-over's audited call: how many of the small model's calls it stands for."""
    response: HttpResponse | None = field(default=None, repr=False, compare=False)
    """The provider's answer to `Request.original`. The gateway sends it in place of `reply`."""
    unsupported: str | None = None
    """Why `reply` is not all of `response`, or not an answer to `messages` and `tools` alone.

    Such a call must not be recorded as training data, or compared with another model's.
    """


@runtime_checkable
class ChatModel(Protocol):
    """Subclass it to get the defaults of all but `describe`, `complete` and `close`."""

    @property
    def api(self) -> str | None:
        """The API whose requests it passes on unchanged: chat, responses or anthropic.

        The gateway refuses a request that is `unsupported`, unless it is in this API. A wrapper
        gives that of the model to which it sends such requests.
        """
        return None

    @property
    def native_controls(self) -> bool:
        """Whether a server applies a request's controls. If not, use `emulate_controls`."""
        return False

    def describe(self) -> dict[str, str]:
        """What identifies this model in `run.json`: `model`, and `base_url` if any. No secrets."""

    async def complete(self, request: Request) -> Completion:
        """One assistant turn, under the request's controls.

        Raises LimitReached(OUT_OF_CONTEXT) if the prompt does not fit, ModelFailure if this call
        failed, and RunError if every later call would fail too. Raises Unsupported for a control
        that it cannot apply.
        """

    async def count_tokens(self, request: Request) -> int:
        """The prompt's length: exact where the model has a tokenizer, or else an estimate."""
        return estimate_prompt(request)

    async def forward(self, request: HttpRequest, sink: Sink) -> HttpResponse | None:
        """Pass on a request for another route, such as embeddings. None refuses it, with a 404."""
        return None

    async def close(self) -> None:
        """Release what belongs to the running event loop. The model can be used again later."""


@dataclass(frozen=True, slots=True)
class Sample:
    ids: list[int]
    """Includes the stop id, if one was drawn."""
    logprobs: list[float]
    stop: Stop
    policy_version: int = 0


class Sampler(Protocol):
    async def sample(
        self, prompt_ids: Sequence[int], sampling: Sampling, stop_ids: frozenset[int]
    ) -> Sample:
        """Continue the prompt. Raises as `ChatModel.complete` does."""

    async def close(self) -> None: ...


def estimate_prompt(request: Request) -> int:
    specs = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
    tools = len(jsonio.dumps(specs)) // _BYTES_PER_TOKEN if specs else 0
    return tools + sum(map(estimate_message, request.messages))


def estimate_message(message: Message) -> int:
    calls = "".join(call.name + call.arguments for call in message.tool_calls)
    size = len((message.reasoning + message.content + calls).encode(errors="surrogatepass"))
    media = sum(_estimate_media(item) for _, item in message.media) if message.media else 0
    return _TOKENS_PER_MESSAGE + size // _BYTES_PER_TOKEN + media


def _estimate_media(item: Media) -> int:
    """What has no known number of pixels counts as one large image."""
    if isinstance(item, Image) and item.width:
        return min(1 + item.width * item.height // _PIXELS_PER_TOKEN, _TOKENS_PER_IMAGE)
    return _TOKENS_PER_IMAGE
