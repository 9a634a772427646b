"""Check that a server samples from the weights being trained, and if not, work out why.

A fixed tolerance has to allow for bf16, which can be more than one update's whole effect. So each
usual cause is also tried out: one that explains the server's logprobs far better than the
trainer's own weights do is named, however small the difference.
"""

import asyncio
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from pentagym.core.errors import ModelFailure, RunError
from pentagym.core.messages import Message
from pentagym.models.endpoint.errors import CallError, Kind
from pentagym.models.protocols import Sampling
from pentagym.models.servers.model import RemoteSampler
from pentagym.models.servers.server import Server
from pentagym.trainer.backend import Backend
from pentagym.trainer.sequences import TokenSequence, trained_tokens
from pentagym.trainer.servers.adapter_sync import Adapter
from pentagym.trainer.tracking.metrics import GAP_TOLERANCE

_PROBE = [Message("user", "Write an unusual story about a lighthouse, with some numbers in it.")]
_SAMPLES, _TOKENS = 4, 24
_ROUNDING = 1e-4  # in fp32, in nats for each token
_FAR_BETTER = 4
_ENOUGH_TOKENS = 16


@runtime_checkable
class ServableBackend(Backend, Protocol):
    """What a back end must also have, for inference servers to sample in its place."""

    tokenizer: Any
    vocab_size: int

    async def export_adapter(self, folder: Path) -> None:
        """Write the LoRA adapter alone, as peft does."""

    async def snapshot(self) -> None:
        """Keep a copy of the trained weights as they are now."""

    async def logprob_gap(
        self,
        sequences: list[TokenSequence],
        temperature: float,
        weights: Literal["current", "base", "snapshot"] = "current",
    ) -> float:
        """The mean absolute difference from the sampled logprobs; infinite with no such weights."""


class LogprobCheck:
    def __init__(self, backend: ServableBackend, temperature: float) -> None:
        self._backend, self._temperature = backend, temperature
        self._prompt, self._stop_ids = (
            backend.renderer.prompt_ids(_PROBE),
            backend.renderer.stop_ids,
        )

    async def check(self, server: Server, adapter: Adapter) -> None:
        """`adapter` must have the back end's current weights. Raises CallError if a call fails."""
        await server.check_tokenizer(self._backend.tokenizer, self._stop_ids)
        sampler = RemoteSampler(server, adapter.name)
        seeds = range(adapter.version * _SAMPLES, (adapter.version + 1) * _SAMPLES)
        drawn = await asyncio.gather(
            *(self._draw(sampler, seed) for seed in seeds), return_exceptions=True
        )
        for error in drawn:
            if isinstance(error, BaseException):
                raise CallError(Kind.REFUSED, str(error)) if type(error) is ModelFailure else error
        sequences = [sequence for sequence in drawn if isinstance(sequence, TokenSequence)]
        if finding := await self._disagreement(server, sequences):
            raise RunError(
                f"The logprobs of {server} are not the trainer's, at policy version "
                f"{adapter.version}: {finding}"
            )

    async def _draw(self, sampler: RemoteSampler, seed: int) -> TokenSequence:
        sampling = Sampling(_TOKENS, self._temperature, seed)
        sample = await sampler.sample_once(self._prompt, sampling, self._stop_ids)
        ids = [*self._prompt, *sample.ids]
        return TokenSequence(ids, list(range(len(self._prompt), len(ids))), sample.logprobs, 0.0)

    async def _disagreement(self, server: Server, sequences: list[TokenSequence]) -> str | None:
        if max(max(sequence.ids) for sequence in sequences) >= self._backend.vocab_size:
            return "it samples ids that --model does not have, so it serves another model."
        gap = await self._backend.logprob_gap(sequences, self._temperature)
        if gap < _ROUNDING:
            return None
        differ = f"they differ by {gap:.2g} a token."
        if trained_tokens(sequences) >= _ENOUGH_TOKENS:
            other_gap, cause = await self._likeliest_cause(server, sequences)
            if other_gap * _FAR_BETTER < gap:
                return f"{differ} {cause}"
        if gap <= GAP_TOLERANCE:
            return None
        return f"{differ} It may serve another model than --model, or a coarsely quantised one."

    async def _likeliest_cause(
        self, server: Server, sequences: list[TokenSequence]
    ) -> tuple[float, str]:
        """The cause that leaves the smallest gap, after that gap."""
        gap, temperature = self._backend.logprob_gap, self._temperature
        unapplied = "They match the base model: the adapter was loaded, but is not applied."
        stale = "They match the weights before the last update: its adapter is stale."
        causes = [
            (await gap(sequences, temperature, "base"), unapplied),
            (await gap(sequences, temperature, "snapshot"), stale),
        ]
        if temperature != 1:
            untempered = f"They leave out the temperature. {server.kind.temperature_advice}"
            causes.append((await gap(sequences, 1.0), untempered))
        return min(causes)
