"""A trained network as safetensors, with all else that its published checkpoint holds."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pentagym.models.image_processor import copy_processor
from pentagym.models.local.language_model import towers
from pentagym.models.pretrained import find_file, quantization_of, read_config
from pentagym.system.progress import say

_UNQUANTIZED = (torch.bfloat16, torch.float16, torch.float32)


def write_model(network: Any, base: str, folder: Path) -> str:
    """`base` is the published model that training began with. Returns the weights' main type."""
    try:
        config = read_config(base)
        published = _read_tensors(base)
    except (OSError, ValueError):  # a model that was trained in full may outlive its base
        say(f"{base} cannot be read, so the export holds only what was loaded for training.")
        config, published = network.config, {}
    same_class = config.model_type == network.config.model_type
    if same_class and not copy_processor(base, folder) and towers(network):
        say(f"No processor files were found in {base}, so the export has none.")
    dtype = _main_dtype(published) or config.dtype or network.dtype
    if quantization_of(config):
        say(f"The base model is quantised, and the export is not: it is in {_name(dtype)}.")
    tensors = _tensors(
        network, published, dtype, keep_rest=same_class and not quantization_of(config)
    )
    save_torch_state_dict(tensors, folder, max_shard_size="5GB")
    for part in (network.config, *(getattr(network.config, n) for n in network.config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    network.config.architectures = [type(network).__name__]
    network.config.save_pretrained(folder)
    network.generation_config.save_pretrained(folder)
    return _name(dtype)


def _tensors(
    network: Any, published: dict[str, Tensor], dtype: torch.dtype, *, keep_rest: bool
) -> dict[str, Tensor]:
    """Under the published names and types, with the published weights that were not loaded."""
    state, name_of = network.state_dict(), _published_name(network, published)
    tied = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(
        network.named_parameters()
    )
    own, copies = (
        {name_of(name): value for name, value in revert_weight_conversion(network, part).items()}
        for part in ({n: v for n, v in state.items() if n not in tied}, {n: state[n] for n in tied})
    )
    # Some checkpoints store a tied head as well, and it must not keep its untrained values.
    own |= {name: value for name, value in copies.items() if name in published}
    for name, value in own.items():
        if value.is_floating_point():
            stored = published[name].dtype if name in published else dtype
            own[name] = _rounded(value, stored if stored in _UNQUANTIZED else dtype)
    rest = {name: value for name, value in published.items() if name not in own}
    # Under other names, the rest could be untrained copies of ours. A merge may untie the head.
    same_layout = all(
        published[name].shape == value.shape if name in published else "lm_head." in name
        for name, value in own.items()
    )
    if keep_rest and rest and not same_layout:
        say("The base model names its weights otherwise, so the export holds only those loaded.")
    return own | rest if keep_rest and same_layout else own


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, as safetensors takes no views, such as one expert of a fused tensor.

    Rounding to the nearest bf16 would put each weight that has moved little back where it began,
    and undo a good part of a short run. Stochastic rounding keeps the update on average.
    """
    if (value.dtype, dtype) == (torch.float32, torch.bfloat16):
        random = torch.Generator().manual_seed(0)  # so that the copies of a tied weight stay equal
        noise = torch.randint(1 << 16, value.shape, generator=random, dtype=torch.int32)
        bits = value.view(torch.int32) + noise.to(value.device)
        value = bits.bitwise_and_(-1 << 16).view(torch.float32)
    return value.to(dtype, copy=True)


def _published_name(network: Any, published: dict[str, Tensor]) -> Callable[[str], str]:
    """Some checkpoints, such as GPT-2's, leave out the base model's prefix."""

    def name_of(name: str) -> str:
        short = name.removeprefix(f"{network.base_model_prefix}.")
        return short if short in published and name not in published else name

    return name_of


def _read_tensors(model: str) -> dict[str, Tensor]:
    """They are mapped, not read. A checkpoint that is not in safetensors gives none."""
    files = {"model.safetensors"}
    if index := find_file(model, "model.safetensors.index.json"):
        files = set(json.loads(index.read_bytes())["weight_map"].values())
    paths = filter(None, (find_file(model, file) for file in sorted(files)))
    return {name: value for path in paths for name, value in load_file(path).items()}


def _main_dtype(tensors: dict[str, Tensor]) -> torch.dtype | None:
    sizes = Counter[torch.dtype]()
    for value in tensors.values():
        if value.dtype in _UNQUANTIZED:
            sizes[value.dtype] += value.numel()
    return sizes.most_common(1)[0][0] if sizes else None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
