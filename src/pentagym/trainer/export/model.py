"""A trained model as one folder that needs no adapter: `export --format model` or `gguf`."""

import json
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError, describe
from pentagym.core.messages import ToolSpec
from pentagym.models.image_processor import copy_processor, find_image_processor
from pentagym.models.pretrained import (
    describe_local,
    quantization_of,
    read_network,
    read_tokenizer,
    trained_model,
)
from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.stored.serving import ServingTemplate, serving_template
from pentagym.runs.index import ROLLOUTS_FILE, RUN_FILE, read_rollouts, read_run
from pentagym.system.files import atomic_folder
from pentagym.system.progress import say
from pentagym.trainer.export.gguf_file import check_convertible, write_gguf
from pentagym.trainer.export.model_card import GGUF_FILE, Serving, model_card
from pentagym.trainer.export.ollama import modelfile

_STAGES = ("rl", "sft")
_ROLLOUTS_WITH_TOOLS = 1000  # read for their tools


@dataclass(frozen=True)
class ExportedModel:
    source: str
    out: str


def export_model(
    run: str | Path, out: str | Path | None = None, *, gguf: bool = False
) -> ExportedModel:
    """`run` is a training run's folder, or its `model/` or `best/`. `out` must be new or empty."""
    source = _find_model(Path(run).expanduser())
    name = f"{source.parent.name}-{source.name}" + "-gguf" * gguf
    target = Path(out).expanduser() if out else Path(name)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Use another --out.")
    record = read_run(source.parent)

    from pentagym.models.local.policy import TORCH_THREAD
    from pentagym.models.tinker.download import with_weights

    with with_weights(source) as folder:
        model, tokenizer, base = TORCH_THREAD.submit(_merged, folder).result()
    ends = model.generation_config.eos_token_id
    images = find_image_processor(str(source), model.config)
    renderer = Renderer(tokenizer, [ends] if isinstance(ends, int) else ends or [], images)
    template = serving_template(renderer)
    if gguf:
        check_convertible(model.config, tokenizer)
    with atomic_folder(target.resolve()) as draft:
        draft.mkdir()
        write = _write_gguf if gguf else _write_safetensors
        weights = TORCH_THREAD.submit(write, model, renderer, template, source, draft).result()
        ollama = (draft / "Modelfile").exists()
        tools = "unreadable" if renderer.traits.unreadable_tools else renderer.traits.tool_format
        serving = Serving(weights, tools, template.exact, gguf, ollama)
        card = model_card(record, target.resolve().name, base, serving, best=source.name == "best")
        (draft / "README.md").write_text(card, encoding="utf-8")
    return ExportedModel(str(source), str(target))


def _write_safetensors(
    model: Any, renderer: Renderer, template: ServingTemplate, source: Path, folder: Path
) -> str:
    """Returns the type of the weights, as `_write_gguf` does."""
    from pentagym.trainer.export.weights import write_model

    weights = write_model(model, _first_base(source), folder)
    copy_processor(source, folder)  # with the image size of training
    template.save(folder)
    return weights


def _write_gguf(
    model: Any, renderer: Renderer, template: ServingTemplate, source: Path, folder: Path
) -> str:
    end_id, context = renderer.traits.end_id, model.config.max_position_embeddings
    write_gguf(model, template.tokenizer, end_id, folder / GGUF_FILE)
    stop, tools = renderer.decode([end_id]), _trained_tools(source.parent)
    if text := modelfile(template, tools, GGUF_FILE, stop, context):
        (folder / "Modelfile").write_text(text, encoding="utf-8", errors="replace", newline="\n")
    else:
        say("No Modelfile is written, as Ollama's templates cannot give this model's prompts.")
    return "Q8_0"


def _first_base(model: Path) -> str:
    """The model that training began with, which may be several runs back."""
    seen, name = set(), str(model)
    while (Path(name).parent / RUN_FILE).is_file() and name not in seen:
        seen.add(name)
        if (adapter := Path(name, "adapter_config.json")).is_file():
            name = json.loads(adapter.read_bytes())["base_model_name_or_path"]
        else:
            name = read_run(Path(name).parent).settings.get("model", name)
    return name


def _trained_tools(run: Path) -> list[ToolSpec]:
    """Those in a run's rollouts and in the logs that it learned, if they are still there."""
    folders = (Path(f) for f in (run, read_run(run).settings.get("run")) if f)
    stored = (read_rollouts(f) for f in folders if (f / ROLLOUTS_FILE).is_file())
    rollouts = chain.from_iterable(islice(each, _ROLLOUTS_WITH_TOOLS) for each in stored)
    tools = (tool for rollout in rollouts for turn in rollout.turns for tool in turn.tools)
    return list({(tool.name, tool.description): tool for tool in tools}.values())


def _find_model(path: Path) -> Path:
    path = path.resolve()
    if path.name not in ("model", "best") or (path / RUN_FILE).exists():
        path = trained_model(path)
    kind = read_run(path.parent).kind
    if not path.is_dir():
        raise InputError(f"{path.parent} has no {path.name}/: it holds no finished training.")
    if kind != "distill":
        return path
    # Its model is a copy of one stage's, and that stage's folder says how it was trained.
    stages = (path.parent / stage / name for stage in _STAGES for name in ("model", "best"))
    return next((stage for stage in stages if _digest(stage) == _digest(path)), path)


def _digest(model: Path) -> str | None:
    return describe_local(str(model)).get("model_weights")


def _merged(source: Path) -> tuple[Any, Any, str | None]:
    """On the CPU and in fp32, as a merge in bf16 would round small updates away."""
    import peft
    import torch
    from safetensors import SafetensorError

    from pentagym.models.local.adapters import load_adapter, merge
    from pentagym.models.local.quantized import dequantized, read_quantized, stored_quantization

    try:
        tokenizer = read_tokenizer(source)
        if not (source / "adapter_config.json").exists():
            return read_network(source, torch.float32), tokenizer, None
        config = peft.PeftConfig.from_pretrained(str(source))
        base, quantization = config.base_model_name_or_path, stored_quantization(source)
        network = dequantized(read_quantized(base, torch.float32, quantization, "cpu"))
        if method := quantization_of(network.config):
            raise InputError(f"An adapter cannot be merged into weights quantised with {method}.")
        return merge(load_adapter(network, str(source), config)), tokenizer, base
    except InputError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        cause = describe(error).partition("\n")[0]
        raise InputError(f"Cannot load {source}, or the model under it. ({cause})") from None
