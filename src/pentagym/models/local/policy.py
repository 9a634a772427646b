"""Load and save the weights that are sampled from and trained."""

import asyncio
import logging
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import peft
import torch
import transformers
from safetensors import SafetensorError

from pentagym.core.errors import InputError, describe, near_path
from pentagym.models.image_processor import ImageProcessor
from pentagym.models.local.adapters import (
    add_lora,
    check_supported,
    fuse,
    load_adapter,
    merge,
    merge_experts,
)
from pentagym.models.local.language_model import towers
from pentagym.models.local.precision import compute_in_bf16, give_fp32_logits
from pentagym.models.local.quantized import (
    NF4,
    Quantization,
    dequantized,
    is_quantized,
    read_quantized,
    save_quantization,
    stored_quantization,
)
from pentagym.models.local.tree.support import enable_tree, probed_cache
from pentagym.models.local.vision import add_vision
from pentagym.models.pretrained import read_tokenizer
from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.stored.serving import ServingTemplate, serving_template

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("pentagym")

TORCH_THREAD = ThreadPoolExecutor(1, "pentagym-torch")
"""All tensor work runs here, so that the event loop stays free and there is one OpenMP pool.

With a second pool there are more threads than cores, so OpenMP sleeps after every operation.
"""

if hasattr(os, "register_at_fork"):
    # A child inherits the executor without its thread, and would wait for that for ever.
    os.register_at_fork(
        after_in_child=lambda: ThreadPoolExecutor.__init__(TORCH_THREAD, 1, "pentagym-torch")
    )

# transformers advises to install kernels that run only on a GPU.
logging.getLogger("transformers.integrations.hub_kernels").addFilter(
    lambda record: "is falling back" not in record.getMessage() or torch.cuda.is_available()
)
# `load_policy` says that such a model takes the plain path.
logging.getLogger("transformers.modeling_utils").addFilter(
    lambda record: "setting its attention implementation dynamically" not in record.getMessage()
)

_DEFAULT_CONTEXT = 32_768  # for models, such as recurrent ones, that state no limit


async def on_torch_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return await asyncio.wrap_future(TORCH_THREAD.submit(function, *args, **kwargs))


@dataclass
class Policy:
    model: Any
    """A peft model where there is an adapter, else the same as `network`."""
    network: Any
    """The transformers model, with any adapter layers in it."""
    tokenizer: Any
    on_tree: bool
    """Whether the network attends over a token tree. If not, it runs padded batches."""
    version: int = 0
    """Every update increments it, which tells samplers to drop their KV cache."""
    mixed: bool = False
    """Whether the weights are fp32, and the layers compute in bf16."""
    quantization: Quantization | None = None
    """How the weights under the adapter were quantised on loading."""
    images: ImageProcessor | str = "it has no image processor"
    """Its image processor, or why it takes no images."""

    @property
    def context(self) -> int:
        config = self.network.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT

    @property
    def eos_ids(self) -> list[int]:
        ids = self.network.generation_config.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []

    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.eos_ids, self.images)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        if self.quantization:
            save_quantization(self.quantization, folder)
        self._serving_template.save(folder)
        if not isinstance(self.images, str):
            self.images.save(folder)

    @cached_property
    def _serving_template(self) -> ServingTemplate:
        return serving_template(self.renderer())


def load_policy(
    name: str,
    *,
    lora_rank: int | None = None,
    full: bool = False,
    load_in_4bit: bool = False,
    image_size: int | None = None,
    seed: int = 0,
    resumed: Collection[str] = (),
) -> Policy:
    """Load a model or an adapter, to sample from, or to train with LoRA or in full.

    Training an adapter with LoRA continues that adapter, whatever its rank. `resumed` names the
    weights of a checkpoint that will be loaded.
    """
    device = _pick_device()
    fast = _fast_in_bf16(device)
    half = fast and not full  # small updates would vanish in bf16 weights
    dtype = torch.bfloat16 if half else torch.float32
    model, tokenizer, quantization = _read(name, dtype, device, NF4 if load_in_4bit else None, full)
    adapted = isinstance(model, peft.PeftModel)
    if lora_rank and not adapted:
        model = add_lora(model.to(device), lora_rank, seed, resumed)
    elif not lora_rank:
        if adapted and (half or is_quantized(model)):  # merging would round small updates away
            merge_experts(model)
        elif adapted:
            model = merge(model)
        model.requires_grad_(full)
    # Dropout stays off in training too, or the trainer would not score the policy that sampled.
    model.to(device).eval()
    network = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    for weight in towers(network):
        weight.requires_grad_(False)
    fuse(network)
    if fast:
        give_fp32_logits(network.get_output_embeddings())
    if reason := enable_tree(network):
        log.warning("%s takes the plain path, without prefix sharing: %s.", name, reason)
    mixed = fast and full and reason is None and _try_bf16(name, network)
    images = add_vision(network, name, image_size)
    return Policy(
        model,
        network,
        tokenizer,
        reason is None,
        mixed=mixed,
        quantization=quantization,
        images=images,
    )


def _try_bf16(name: str, network: Any) -> bool:
    undo = compute_in_bf16(network)
    try:
        probed_cache(network)
    except RuntimeError as error:  # a weight that is read outside the layers' parts is still fp32
        undo()
        log.warning("%s computes in fp32, as a trial in bf16 failed (%s).", name, describe(error))
        return False
    return True


def _fast_in_bf16(device: str) -> bool:
    return device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _pick_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _read(
    name: str, dtype: torch.dtype, device: str, quantization: Quantization | None, full: bool
) -> tuple[Any, Any, Quantization | None]:
    def read(base: str) -> Any:
        network = read_quantized(base, dtype, quantization, device)
        return dequantized(network) if full else network

    try:
        if transformers.utils.find_adapter_config_file(name) is None:
            return read(name), read_tokenizer(name), quantization
        check_supported(config := peft.PeftConfig.from_pretrained(name))
        base = config.base_model_name_or_path
        quantization = stored_quantization(name) or quantization
        model = load_adapter(read(base), name, config)
        own = transformers.utils.has_file(name, "tokenizer_config.json")
        return model, read_tokenizer(name if own else base), None if full else quantization
    except InputError:
        raise
    except (OSError, ValueError, LookupError, ImportError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        advice = near_path(Path(name), "*/") or (
            "Give a Hugging Face id or a folder. To evaluate a model at an endpoint, `eval` takes "
            "--base-url."
        )
        raise InputError(f"Cannot load the model {name!r}. {advice} ({cause})") from None
