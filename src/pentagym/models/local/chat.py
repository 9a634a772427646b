"""The local model as a chat model."""

from pathlib import Path

from pentagym.models.local.policy import TORCH_THREAD, load_policy
from pentagym.models.local.sampler import LocalSampler
from pentagym.models.named import describe_local, local_name
from pentagym.models.rendering import Renderer
from pentagym.models.token_model import TokenModel


class LocalModel(TokenModel):
    def __init__(
        self, model: str | Path, *, lora_rank: int | None = None, full: bool = False, seed: int = 0
    ) -> None:
        name = local_name(model)
        self._description = describe_local(name)
        loading = TORCH_THREAD.submit(load_policy, name, lora_rank=lora_rank, full=full, seed=seed)
        self.policy = loading.result()
        sampler = TORCH_THREAD.submit(LocalSampler, self.policy).result()
        self.engine = sampler.engine
        ends = self.policy.network.generation_config.eos_token_id
        stop_ids = [ends] if isinstance(ends, int) else ends or []
        super().__init__(name, Renderer(self.policy.tokenizer, stop_ids), sampler)

    def describe(self) -> dict[str, str]:
        return self._description
