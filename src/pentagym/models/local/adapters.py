"""peft's adapters: LoRA layers that cost little more than those they adapt, and merging."""

from typing import Any

from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional

from pentagym.core.errors import InputError, describe


class FusedLora(lora.Linear):  # type: ignore[misc]
    """peft scales and adds in two more passes over each output: a tenth of the time on a CPU."""

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or args or kwargs:
            adapted: Tensor = super().forward(inputs, *args, **kwargs)
            return adapted
        (name,), base = self.active_adapters, self.base_layer
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        rows = inputs.reshape(-1, inputs.shape[-1])
        low = functional.linear(rows, down.to(rows.dtype)) * self.scaling[name]
        outputs = functional.linear(rows, base.weight, base.bias).addmm_(low, up.T.to(rows.dtype))
        return outputs.view(*inputs.shape[:-1], -1)


def fuse(network: Any) -> None:
    """The weights and their names stay as they are, so peft saves and loads them as before."""
    for module in network.modules():
        if is_plain_lora(module):
            module.__class__ = FusedLora


def check_supported(config: Any) -> None:
    """These change the model's input in peft's own `forward`, which is never called here."""
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise InputError("Prompt tuning, prefix tuning and activated LoRA are not supported.")


def merge(model: Any) -> Any:
    """The network under a peft model, with the adapter in its weights."""
    network = model.get_base_model()
    embeddings = network.get_input_embeddings(), network.get_output_embeddings()
    if any(isinstance(layer, BaseTunerLayer) for layer in embeddings):
        # Were the two still tied, what is merged into one would change the other.
        head = (
            embeddings[1].get_base_layer()
            if isinstance(embeddings[1], BaseTunerLayer)
            else embeddings[1]
        )
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        network.config.tie_word_embeddings = False
    try:
        return model.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"peft cannot merge this adapter: {describe(error)}") from None


def is_plain_lora(module: Any) -> bool:
    """Whether this is a linear layer with a plain adapter: not DoRA, and not quantised."""
    if type(module) not in (lora.Linear, FusedLora):
        return False
    plain = not module.lora_variant and not any(module.lora_bias.values())
    return plain and type(module.base_layer) is nn.Linear


def mergeable(module: Any) -> bool:
    return type(module) is nn.Linear or is_plain_lora(module)
