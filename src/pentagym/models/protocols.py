"""The two model protocols: a chat model works in messages, a sampler in token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from pentagym.core import jsonio
from pentagym.core.dialects.base import NO_CONTROLS, Controls
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Stop, Tokens, Usage

WHOLE_CONTEXT = 2**31 - 1
"""As `max_tokens` for a sampler: a reply may fill the context."""

_BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int | None = None
    """For one turn. None leaves it to the endpoint, or to the local default."""
    temperature: float | None = None
    """0 is greedy. None leaves it to the endpoint, and is 1 locally."""
    seed: int = 0
    """Fixes a local sampler's draws, whatever else shares the batch."""


@dataclass(frozen=True, slots=True)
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


@dataclass(frozen=True, slots=True)
class Completion:
    reply: Message
    stop: Stop = "end"
    usage: Usage | None = None
    tokens: Tokens | None = None
    model: str | None = None
    """The name of the model that answered. A wrapper passes on its inner model's."""
    stop_sequence: str | None = None
    """The request's stop sequence that ended the reply. `tokens` may run on past it."""


@runtime_checkable
class ChatModel(Protocol):
    """Subclass it to get the defaults of `native_controls` and `count_tokens`."""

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
    return _TOKENS_PER_MESSAGE + size // _BYTES_PER_TOKEN
