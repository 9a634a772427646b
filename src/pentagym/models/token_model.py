"""A chat model made of a renderer and a sampler, whose turns hold their exact token ids."""

import logging
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Protocol, runtime_checkable

from pentagym.core.errors import InputError
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Tokens, Usage
from pentagym.core.template_args import read_template_args, template_args_text
from pentagym.models.controls import Unsupported, emulate_controls, needs_grammar
from pentagym.models.protocols import ChatModel, Completion, Request, Sample, Sampler, Sampling
from pentagym.models.templates.arguments import (
    THINKING_SWITCHES,
    argument_names,
    with_template_args,
)
from pentagym.models.templates.grammar import Grammar, Grammars
from pentagym.models.templates.renderer import IDS_ONLY, Renderer
from pentagym.system import threads
from pentagym.system.clock import queued

# Reading a vocabulary takes about a second, and training makes a model for each group.
_grammars_of = lru_cache(maxsize=4)(Grammars)


@runtime_checkable
class ConstrainedSampler(Protocol):
    async def sample_constrained(
        self,
        prompt_ids: Sequence[int],
        sampling: Sampling,
        stop_ids: frozenset[int],
        grammar: Grammar,
    ) -> Sample:
        """As `Sampler.sample`, within the grammar. Raises Unsupported for one that it cannot apply.

        The logprobs are the model's own, from before the mask, or there are none. So a token that
        the grammar forced on the model looks as unlikely as the model found it.
        """


@runtime_checkable
class ImageSampler(Protocol):
    """A sampler in this process, which can read a prompt's images from its `Placeholder`s."""

    reads_images: bool


class TokenModel(ChatModel):
    in_training = True
    """Whether a trainer learns from the turns that it samples."""

    def __init__(self, name: str, renderer: Renderer, sampler: Sampler) -> None:
        self.name = name
        self.renderer = renderer
        self.sampler = sampler

    def describe(self) -> dict[str, str]:
        return {"model": self.name}

    async def complete(self, request: Request) -> Completion:
        grammars = needs_grammar(request.controls) and isinstance(self.sampler, ConstrainedSampler)
        sample = partial(self._sample, self._renderer_for(request))
        await self._check_media(request)
        return await emulate_controls(request, sample, grammars=grammars, media=("image",))

    async def count_tokens(self, request: Request) -> int:
        await self._check_media(request)
        return len(self._renderer_for(request).prompt_ids(request.messages, request.tools))

    async def close(self) -> None:
        await self.sampler.close()

    async def _check_media(self, request: Request) -> None:
        if not any(message.media for message in request.messages):
            return
        with queued():  # decoding a large image would hold up the event loop
            await threads.call(self.renderer.check_media, request.messages)
        if not isinstance(self.sampler, ImageSampler):  # a local trainer may sample on servers
            raise Unsupported(f"{self.name} cannot take an image: {IDS_ONLY}")

    def _renderer_for(self, request: Request) -> Renderer:
        """The one that applies the request's own `chat_template_kwargs`, if it has any."""
        given = request.controls.hints.get("chat", {}).get("chat_template_kwargs")
        if given is None or given == {}:
            return self.renderer
        if not isinstance(given, dict):
            raise Unsupported("chat_template_kwargs must be an object")
        try:
            renderer, same = _with_arguments(self.renderer, template_args_text(given))
        except InputError as error:
            raise Unsupported(f"chat_template_kwargs: {error}".rstrip(".")) from None
        if self.in_training and not same:
            raise Unsupported(
                "its chat_template_kwargs change the prompts, and a trained model is saved with "
                "one set of them. Give the same to the trainer, with --template-args"
            )
        return renderer

    async def _sample(self, renderer: Renderer, request: Request) -> Completion:
        new_ids = _new_ids(renderer, request)
        prompt = [*request.known_ids, *new_ids]
        sampling, stop_ids = request.sampling, renderer.stop_ids
        if constrained := needs_grammar(request.controls):
            assert isinstance(self.sampler, ConstrainedSampler)
            grammar = _grammars_of(renderer).of(request.controls, request.tools, prompt)
            sample = await self.sampler.sample_constrained(prompt, sampling, stop_ids, grammar)
        else:
            sample = await self.sampler.sample(prompt, sampling, stop_ids)
        tokens = Tokens(new_ids, sample.ids, sample.logprobs, sample.policy_version)
        if constrained and self.in_training and sampling.temperature != 0:
            # A mask changes the distribution, and the trainer's gradient is that of the unmasked
            # one. So the reply is context for later turns, as a tool's result is.
            tokens = Tokens(new_ids + sample.ids, [], [], sample.policy_version)
            _warn_of_untrained_turns()
        reply = renderer.parse(
            sample.ids, prompt, request.messages, request.tools, cut=sample.stop != "end"
        )
        return Completion(
            reply, sample.stop, Usage(len(prompt), len(sample.ids)), tokens, self.name
        )


def _new_ids(renderer: Renderer, request: Request) -> list[int]:
    if not request.known_ids:
        return renderer.prompt_ids(request.messages, request.tools)
    return renderer.continuation_ids(
        request.messages, request.tools, request.known_messages, request.known_ids[-1]
    )


@lru_cache(maxsize=8)
def _with_arguments(renderer: Renderer, given: str | None) -> tuple[Renderer, bool]:
    """A renderer with these arguments too, and whether its trial prompts are the same."""
    arguments, names = read_template_args(given), argument_names(renderer.tokenizer)
    for switch in THINKING_SWITCHES:
        # Agents turn thinking off for any model. One that never thinks does as they ask.
        if switch not in names and arguments.get(switch) is False and not renderer.traits.thinks:
            del arguments[switch]
    tokenizer = with_template_args(renderer.tokenizer, arguments)
    other = Renderer(tokenizer, renderer.stop_ids, renderer.images)
    user, reply = Message("user", "Why?"), Message("assistant", "So.", reasoning="Hm.")
    tool = ToolSpec("f", "A tool.", {"type": "object", "properties": {}})
    tools = [] if renderer.traits.unreadable_tools else [tool]
    probes = [([user], []), ([Message("system", "Be brief."), user, reply, user], tools)]
    same = all(renderer.prompt_ids(*probe) == other.prompt_ids(*probe) for probe in probes)
    return other, same


@cache
def _warn_of_untrained_turns() -> None:
    logging.getLogger("pentagym").warning(
        "Turns with a response_format or a forced tool_choice are not trained, only the others. "
        "To train them, have the agent leave those parameters out while it is being trained."
    )
