"""Check that a server samples from the weights being trained, and if not, work out why.

A fixed tolerance has to allow for bf16, which can be more than one update's whole effect. So each
usual cause is also tried out: one that explains the server's logprobs far better than the
trainer's own weights do is named, however small the difference.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from pentagym.core.errors import ModelFailure, RunError
from pentagym.core.messages import Message
from pentagym.models.endpoint.errors import Fault, Kind
from pentagym.models.local.policy import Policy, on_torch_thread
from pentagym.models.protocols import Sampling
from pentagym.models.servers.model import RemoteSampler
from pentagym.models.servers.server import Server
from pentagym.models.templates.renderer import Renderer
from pentagym.trainer.local.passes import score
from pentagym.trainer.sequences import TokenSequence
from pentagym.trainer.servers.adapter_sync import Adapter
from pentagym.trainer.tracking.metrics import GAP_TOLERANCE

_PROBE = [Message("user", "Write an unusual story about a lighthouse, with some numbers in it.")]
_SAMPLES, _TOKENS = 4, 24
_ROUNDING = 1e-4  # in fp32, in nats for each token
_FAR_BETTER = 4
_ENOUGH_TOKENS = 16


class Agreement:
    def __init__(self, policy: Policy, renderer: Renderer, temperature: float) -> None:
        self._policy, self._temperature = policy, temperature
        self._prompt, self._stop_ids = renderer.prompt_ids(_PROBE), renderer.stop_ids
        self._previous: dict[str, Tensor] = {}

    def remember_weights(self) -> None:
        """On the torch thread, before an update."""
        self._previous = {name: w.detach().clone() for name, w in self._policy.trainable().items()}

    async def check(self, server: Server, adapter: Adapter) -> None:
        """`adapter` has the weights that the policy has now. Raises Fault if a call fails."""
        await server.check_tokenizer(self._policy.tokenizer, self._stop_ids)
        sampler = RemoteSampler(server, adapter.name)
        seeds = range(adapter.version * _SAMPLES, (adapter.version + 1) * _SAMPLES)
        drawn = await asyncio.gather(
            *(self._draw(sampler, seed) for seed in seeds), return_exceptions=True
        )
        for error in drawn:
            if isinstance(error, BaseException):
                raise Fault(Kind.REFUSED, str(error)) if type(error) is ModelFailure else error
        sequences = [sequence for sequence in drawn if isinstance(sequence, TokenSequence)]
        if finding := await on_torch_thread(self._disagreement, server, sequences):
            raise RunError(
                f"The logprobs of {server} are not the trainer's, at policy version "
                f"{adapter.version}: {finding}"
            )

    async def _draw(self, sampler: RemoteSampler, seed: int) -> TokenSequence:
        sampling = Sampling(_TOKENS, self._temperature, seed)
        sample = await sampler.sample_once(self._prompt, sampling, self._stop_ids)
        ids = [*self._prompt, *sample.ids]
        return TokenSequence(ids, list(range(len(self._prompt), len(ids))), sample.logprobs, 0.0)

    def _disagreement(self, server: Server, sequences: list[TokenSequence]) -> str | None:
        vocabulary = self._policy.network.config.get_text_config().vocab_size
        if max(max(sequence.ids) for sequence in sequences) >= vocabulary:
            return "it samples ids that --model does not have, so it serves another model."
        gap = self._gap(sequences, self._temperature)
        if gap < _ROUNDING:
            return None
        said = f"they differ by {gap:.2g} a token."
        if sum(len(sequence.trained) for sequence in sequences) >= _ENOUGH_TOKENS:
            other_gap, cause = min(self._explanations(server, sequences))
            if other_gap * _FAR_BETTER < gap:
                return f"{said} {cause}"
        if gap <= GAP_TOLERANCE:
            return None
        return f"{said} It may serve another model than --model, or a coarsely quantised one."

    def _explanations(
        self, server: Server, sequences: list[TokenSequence]
    ) -> Iterator[tuple[float, str]]:
        if self._temperature != 1:
            cause = f"They leave out the temperature. {server.kind.temperature_advice}"
            yield self._gap(sequences, 1.0), cause
        weights = self._policy.trainable()
        with _swapped(weights, {name: torch.zeros_like(w) for name, w in weights.items()}):
            gap = self._gap(sequences, self._temperature)
        yield gap, "They match the base model: the adapter was loaded, but is not applied."
        if self._previous:
            with _swapped(weights, self._previous):
                gap = self._gap(sequences, self._temperature)
            yield gap, "They match the weights before the last update: its adapter is stale."

    def _gap(self, sequences: list[TokenSequence], temperature: float) -> float:
        ours = torch.cat(score(self._policy, sequences, temperature))
        theirs = ours.new_tensor([value for sequence in sequences for value in sequence.logprobs])
        return (ours - theirs).abs().mean().item()


@contextmanager
def _swapped(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Iterator[None]:
    own = {name: weight.data for name, weight in weights.items()}
    try:
        for name, weight in weights.items():
            weight.data = values[name]
        yield
    finally:
        for name, weight in weights.items():
            weight.data = own[name]
