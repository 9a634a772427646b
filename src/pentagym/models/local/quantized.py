"""Base weights in 4 bits under an adapter (QLoRA), through bitsandbytes.

An adapter learns to make up for its base's rounding. So its folder says how that base was
quantised, and whatever loads or merges it rounds the base in the same way.
"""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from pentagym.core.errors import InputError, require
from pentagym.models.pretrained import find_file, quantization_of, read_config, read_network

Quantization = dict[str, Any]
"""Arguments of transformers' `BitsAndBytesConfig`."""

NF4: Quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_FILE = "base_quantization.json"

# transformers warns of the type that it was asked for.
logging.getLogger("transformers.integrations.bitsandbytes").addFilter(
    lambda record: "modules are dequantized in" not in record.getMessage()
)


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """On a CPU with bf16, importing bitsandbytes would fetch and run a kernel that is not used."""
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    installed = sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        yield
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": installed} if installed else {})


# peft imports it for any adapter, and reports it if it is broken.
if torch.cpu._is_avx512_bf16_supported():  # noqa: SLF001
    with suppress(Exception), without_hub_kernels():
        import_module("bitsandbytes")


def stored_quantization(adapter: str | Path) -> Quantization | None:
    if (file := find_file(adapter, _FILE)) is None:
        return None
    try:
        stored = json.loads(file.read_bytes())
    except ValueError:
        stored = None
    if stored != NF4:
        raise InputError(f"{file} must hold {json.dumps(NF4)}.")
    return NF4


def save_quantization(quantization: Quantization, adapter: Path) -> None:
    (adapter / _FILE).write_text(json.dumps(quantization), encoding="utf-8")


def read_quantized(
    name: str | Path, dtype: torch.dtype, quantization: Quantization | None, device: str
) -> Any:
    """A checkpoint that bitsandbytes has quantised already is loaded as it is."""
    method = quantization_of(read_config(name))
    if quantization is None and method != "bitsandbytes":
        return read_network(name, dtype)
    if method not in (None, "bitsandbytes"):
        raise InputError(f"{name} is quantised with {method}, so it takes no --load-in-4bit.")
    bitsandbytes = require("bitsandbytes", "qlora")
    options: dict[str, Any] = {"device_map": {"": device}}
    if quantization and method is None:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization)
    network = read_network(name, dtype, **options)
    for layer in network.modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            if layer.source_cls is Conv1D:  # it would be exported transposed
                raise InputError(f"{name} has GPT-2's Conv1D layers, which are not held in 4 bits.")
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
            # On such a CPU, sampling would repack the weights for a kernel with no gradient.
            layer.support_avx512bf16_for_cpu = False
            layer.quant_state = layer.weight.quant_state  # other processes get bare tensors
    if any(".experts." in n and w.ndim == 3 for n, w in network.named_parameters()):
        logging.getLogger("pentagym").warning(
            "bitsandbytes does not quantise the routed experts of %s, so it saves little.", name
        )
    return network


def is_quantized(network: Any) -> bool:
    return quantization_of(network.config) == "bitsandbytes"


def dequantized(network: Any) -> Any:
    """The same function with fp32 weights, which can be trained, or merged with an adapter."""
    return network.dequantize(torch.float32) if is_quantized(network) else network
