"""peft's adapters: adding, loading and merging them, and LoRA layers that cost little."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional

from pentagym.core.errors import InputError, describe
from pentagym.models.local.kernels import linear
from pentagym.models.local.language_model import (
    LINEAR,
    has_experts,
    lora_targets,
    own_names,
    towers,
)
from pentagym.models.local.precision import cast, derived, is_cast

T = TypeVar("T")

log = logging.getLogger("pentagym")

_PEFT_PREFIX = "base_model.model."


class FusedLora(lora.Linear):  # type: ignore[misc]
    """peft scales and adds in two more passes over each output: a tenth of the time on a CPU."""

    def forward(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or args or kwargs:
            adapted: Tensor = super().forward(inputs, *args, **kwargs)
            return adapted
        (name,), base = self.active_adapters, self.base_layer
        down, up = self.lora_A[name].weight, self.lora_B[name].weight
        rows = inputs.reshape(-1, inputs.shape[-1])
        low = functional.linear(rows, cast(down, rows.dtype))
        # The output of bitsandbytes' autograd function may be a view, which cannot be changed.
        add = Tensor.addmm_ if type(base) is nn.Linear else Tensor.addmm
        outputs = add(linear(base, rows), low, cast(up, rows.dtype).T, alpha=self.scaling[name])
        return outputs.view(*inputs.shape[:-1], -1)


class ExpertsLora(lora.ParamWrapper):  # type: ignore[misc]
    """peft adds the adapter to all experts in every pass. A sampler does so once."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged or torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        (name,), weight = self.active_adapters, self.get_param()
        attributes = vars(self.get_base_layer())  # these come before a module's parameters
        attributes[self.parameter_name] = derived(
            weight, lambda: self.get_delta_weight(name).add_(weight)
        )
        try:
            return self.base_layer(*args, **kwargs)
        finally:
            del attributes[self.parameter_name]


def fuse(network: Any) -> None:
    """The weights and their names stay as they are, so peft saves and loads them as before."""
    for module in network.modules():
        if is_plain_lora(module) or _is_qlora(module):
            module.__class__ = FusedLora
        elif type(module) is lora.ParamWrapper:
            module.__class__ = ExpertsLora


def merge_experts(network: Any) -> None:
    """For a model that only samples, in place of a second copy of its experts."""
    for module in network.modules():
        if isinstance(module, lora.ParamWrapper):
            module.merge()


def add_lora(network: Any, rank: int, seed: int, resumed: Collection[str] = ()) -> Any:
    """`resumed` names a checkpoint's weights. A resumed run keeps the layers that it adapted."""
    modules, unused = dict(network.named_modules()), towers(network)
    stored = _adapted_layers(with_own_names(network, dict.fromkeys(resumed)), "lora_")
    stored = {n for n in stored if n in modules and unused.isdisjoint(modules[n].parameters())}
    targets: str | list[str] = sorted({*lora_targets(network), *stored})
    if not all(isinstance(modules[name], LINEAR) for name in stored):
        targets = "all-linear"  # with which peft adapts a router and fused experts as well
    config = peft.LoraConfig(r=rank, lora_alpha=32, target_modules=targets, task_type="CAUSAL_LM")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            return _adapt(network, config)
        except ValueError as error:
            raise InputError(f"This model takes no LoRA adapter; use --full. ({error})") from None


def load_adapter(network: Any, name: str, config: Any) -> Any:
    """A stored adapter, trainable. peft alone would only warn of weights that do not fit."""
    stored = peft.load_peft_weights(name, device="cpu")
    weights = with_own_names(network, stored)
    if weights.keys() != stored.keys():
        _retarget(network, config, weights)
    config.inference_mode = False
    unfit = f"The adapter {name} does not fit {config.base_model_name_or_path}"
    try:
        model = _adapt(network, config)
        result = peft.set_peft_model_state_dict(model, weights)
    except (RuntimeError, ValueError, KeyError) as error:
        raise InputError(f"{unfit}: {' '.join(describe(error).split())[:400]}") from None
    if extra := result.unexpected_keys:
        raise InputError(
            f"{unfit}: {len(extra)} of its weights match no layer, such as {extra[0]}."
        )
    absent, unused = set(result.missing_keys), towers(network)
    needed = [key for key, w in model.named_parameters() if w.requires_grad and w not in unused]
    if lost := [key for key in needed if key in absent]:
        lacks = f"it lacks {len(lost)} weights, such as {lost[0]}"
        loaded = _adapted_layers(set(needed) - absent, "lora_")
        # Some trainers name more layers than they store. A new LoRA layer changes nothing.
        if not (
            loaded
            and config.init_lora_weights
            and loaded.isdisjoint(_adapted_layers(lost, "lora_"))
        ):
            raise InputError(f"{unfit}: {lacks}.")
        log.warning("The adapter %s leaves some of its target layers as they are: %s.", name, lacks)
    return model.eval()


def with_own_names(network: Any, weights: Mapping[str, T]) -> dict[str, T]:
    """The weights of an adapter or a whole model, renamed if they are the text-only class's."""
    own_name, renamed = own_names(network), {}
    for key, value in weights.items():
        name = key.removeprefix(_PEFT_PREFIX)
        renamed[key.removesuffix(name) + own_name(name)] = value
    return renamed


def _adapt(network: Any, config: Any) -> Any:
    model = peft.get_peft_model(network, config)
    if (
        has_experts(network)
        and isinstance(config, peft.LoraConfig)
        and not config.target_parameters
    ):
        # peft shortens the names, and on loading would take `down_proj` for the experts' too.
        config.target_modules = set(model.targeted_module_names)
    return model


def _adapted_layers(keys: Collection[str], prefix: str) -> set[str]:
    found = (key.removeprefix(_PEFT_PREFIX).partition(f".{prefix}") for key in keys)
    return {name.removesuffix(".base_layer") for name, adapted, _ in found if adapted}


def _retarget(network: Any, config: Any, keys: Collection[str]) -> None:
    """Point the config of a text-only class's adapter at the same layers of `network`."""
    modules, own_name = dict(network.named_modules()), own_names(network)
    layers = _adapted_layers(keys, PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type])
    config.target_modules = {
        n for n in layers if isinstance(modules.get(n), (*LINEAR, nn.Embedding))
    }
    if not isinstance(config, peft.LoraConfig):
        return

    def renamed(pattern: str) -> str:
        start = re.match(r"\^?model\\?\.(\w+)", pattern)
        return own_name(f"model.{start[1]}") + pattern[start.end() :] if start else pattern

    config.rank_pattern = {renamed(key): value for key, value in config.rank_pattern.items()}
    config.alpha_pattern = {renamed(key): value for key, value in config.alpha_pattern.items()}
    config.modules_to_save = config.modules_to_save and [*map(renamed, config.modules_to_save)]
    config.target_parameters = config.target_parameters and [
        *map(renamed, config.target_parameters)
    ]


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
        network.config.get_text_config().tie_word_embeddings = False
    try:
        return model.merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"peft cannot merge this adapter: {describe(error)}") from None


def is_plain_lora(module: Any) -> bool:
    """Whether this is a linear layer with a plain adapter: not DoRA, and not quantised."""
    if type(module) not in (lora.Linear, FusedLora):
        return False
    return _is_plain(module) and type(module.base_layer) is nn.Linear


def _is_qlora(module: Any) -> bool:
    """By name, as peft has this class only where bitsandbytes is installed."""
    adapter = isinstance(module, lora.LoraLayer) and type(module).__name__ == "Linear4bit"
    return adapter and _is_plain(module)


def _is_plain(module: Any) -> bool:
    return not module.lora_variant and not any(module.lora_bias.values())


def mergeable(module: Any) -> bool:
    """Whether this is a linear layer that computes in fp32, with at most a plain adapter."""
    plain = (type(module) is nn.Linear and not is_cast(module)) or is_plain_lora(module)
    return plain and module.weight.dtype == torch.float32
