"""A chat model made of a renderer and a sampler, whose turns hold their exact token ids."""

from pentagym.core.rollout import Tokens, Usage
from pentagym.models.controls import emulate_controls
from pentagym.models.protocols import ChatModel, Completion, Request, Sampler
from pentagym.models.templates.renderer import Renderer


class TokenModel(ChatModel):
    def __init__(self, name: str, renderer: Renderer, sampler: Sampler) -> None:
        self.name = name
        self.renderer = renderer
        self.sampler = sampler

    def describe(self) -> dict[str, str]:
        return {"model": self.name}

    async def complete(self, request: Request) -> Completion:
        return await emulate_controls(request, self._sample)

    async def count_tokens(self, request: Request) -> int:
        return len(self.renderer.prompt_ids(request.messages, request.tools))

    async def close(self) -> None:
        await self.sampler.close()

    async def _sample(self, request: Request) -> Completion:
        new_ids = self._new_ids(request)
        prompt = [*request.known_ids, *new_ids]
        sample = await self.sampler.sample(prompt, request.sampling, self.renderer.stop_ids)
        reply = self.renderer.parse(
            sample.ids, prompt, request.messages, request.tools, cut=sample.stop != "end"
        )
        return Completion(
            reply,
            sample.stop,
            Usage(len(prompt), len(sample.ids)),
            Tokens(new_ids, sample.ids, sample.logprobs, sample.policy_version),
            self.name,
        )

    def _new_ids(self, request: Request) -> list[int]:
        if not request.known_ids:
            return self.renderer.prompt_ids(request.messages, request.tools)
        return self.renderer.continuation_ids(
            request.messages, request.tools, request.known_messages, request.known_ids[-1]
        )
