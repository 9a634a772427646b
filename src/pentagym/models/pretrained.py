"""A model's files: find them, identify them, and read them with transformers.

Python that comes with a model is never run. Without `trust_remote_code=False`, transformers would
stop in the middle of a command to ask.
"""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe, require

_SAMPLED_BYTES = 1 << 20


def local_name(model: str | Path) -> str:
    """A folder's absolute path, so that what refers to it works from anywhere; or a hub id."""
    path = Path(model).expanduser()
    if (path / "run.json").is_file() and (path / "model").is_dir():
        path = trained_model(path)
    return str(path.resolve()) if path.is_dir() else str(model)


def trained_model(run: Path) -> Path:
    """A run's last model, or its `best/` if that had the higher held-out reward."""
    if not (run / "best").is_dir():
        return run / "model"
    try:
        results = jsonio.loads((run / "run.json").read_bytes())["results"]
        last = results.get("after", {}).get("mean_reward")
        worse = last is not None and last < results["best"]["reward"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{run / 'run.json'} does not say which model is better ({describe(error)}). "
            f"Give {run / 'model'} or {run / 'best'}."
        ) from None
    return run / ("best" if worse else "model")


def describe_local(name: str) -> dict[str, str]:
    """A folder's weights can change under one name, so they are sampled for a digest."""
    files = sorted(Path(name).glob("*.safetensors")) if Path(name).is_absolute() else []
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            stream.seek(max(0, file.stat().st_size - _SAMPLED_BYTES))
            digest.update(stream.read())
    return {"model": name} | ({"model_weights": digest.hexdigest()[:16]} if files else {})


def read_config(name: str | Path) -> Any:
    transformers = require("transformers", "train")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def read_network(name: str | Path, dtype: Any, **loading: Any) -> Any:
    """As the class that it was published for, so that its adapters and exports fit that class."""
    transformers = require("transformers", "train")
    transformers.utils.logging.disable_progress_bar()
    config = read_config(name)
    text_only = any(each.endswith("ForCausalLM") for each in config.architectures or ())
    auto = transformers.AutoModelForCausalLM
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if multimodal and not text_only and not config.is_encoder_decoder:
        auto = transformers.AutoModelForImageTextToText
    method, options = quantization_of(config), {}
    if method is None and find_file(name, "hf_quant_config.json"):
        method = "modelopt"  # transformers would load NVIDIA's FP8 weights without their scales
    # Their kernels have no backward pass, or need a recent GPU.
    if method == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    elif method == "fp8":
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    quantized = f"{name} is quantised with {method}. Use its unquantised checkpoint."
    try:
        network, report = auto.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            **options | loading,
        )
    except (ImportError, RuntimeError) as error:
        if method is None:
            raise
        raise InputError(f"{quantized} ({describe(error)})") from None
    if method and not options and not vars(network).get("is_quantized"):
        raise InputError(quantized)  # transformers skips a method that it does not know
    _check_complete(name, network, report["missing_keys"])
    return network


def quantization_of(config: Any) -> str | None:
    """The method's name, such as fp8."""
    found = config.to_dict().get("quantization_config")
    method = found.get("quant_method", "bitsandbytes") if found else None
    return method and str(getattr(method, "value", method))  # a loaded model's is an enum


def _check_complete(name: str | Path, network: Any, missing: Collection[str]) -> None:
    """transformers gives random values to the weights that a checkpoint lacks."""
    used = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    if lost := [
        key for key, value in network.named_parameters() if key in missing and value in used
    ]:
        raise InputError(f"{name} lacks {len(lost)} of the model's weights, such as {lost[0]}.")


def read_tokenizer(name: str | Path) -> Any:
    transformers = require("transformers", "train")
    # Where mistral-common is installed, as beside vLLM, its tokenizer has no chat template.
    load = transformers.AutoTokenizer.from_pretrained
    tokenizer = load(name, trust_remote_code=False, mistral_format=False)
    # Some vision-language checkpoints have a template only for their processor.
    if not tokenizer.chat_template and (file := find_file(name, "chat_template.json")):
        tokenizer.chat_template = jsonio.loads(file.read_bytes()).get("chat_template")
    return tokenizer


def find_file(name: str | Path, file: str) -> Path | None:
    """One file of a model's folder or hub repository, if it has that file."""
    found = require("transformers", "train").utils.cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None
