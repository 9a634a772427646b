"""A trained model as one folder that needs no adapter: `pentagym export --format model`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError, describe
from pentagym.models.pretrained import describe_local, read_network, read_tokenizer, trained_model
from pentagym.runs.index import RUN_FILE, read_run
from pentagym.system.files import atomic_folder, writing
from pentagym.trainer.export.model_card import model_card

_STAGES = ("rl", "sft")


@dataclass(frozen=True)
class ExportedModel:
    source: str
    out: str


def export_model(run: str | Path, out: str | Path | None = None) -> ExportedModel:
    """`run` is a training run's folder, or its `model/` or `best/`. `out` must be new or empty."""
    source = _find_model(Path(run).expanduser())
    target = Path(out).expanduser() if out else Path(f"{source.parent.name}-{source.name}")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already. Use another --out.")
    record = read_run(source.parent)

    from pentagym.models.local.policy import TORCH_THREAD
    from pentagym.trainer.local.checkpoints import as_os_error

    model, tokenizer, base = TORCH_THREAD.submit(_merged, source).result()
    with writing(target):
        target.resolve().parent.mkdir(parents=True, exist_ok=True)
    with atomic_folder(target.resolve()) as draft, as_os_error():
        TORCH_THREAD.submit(model.save_pretrained, draft).result()
        tokenizer.save_pretrained(draft)
        card = model_card(record, target.resolve().name, base, best=source.name == "best")
        (draft / "README.md").write_text(card, encoding="utf-8")
    return ExportedModel(str(source), str(target))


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

    from pentagym.models.local.adapters import merge

    config = source / "adapter_config.json"
    try:
        tokenizer = read_tokenizer(source)
        if not config.exists():
            return read_network(source, torch.float32), tokenizer, None
        base = json.loads(config.read_bytes())["base_model_name_or_path"]
        adapted = peft.PeftModel.from_pretrained(
            read_network(base, torch.float32), source, torch_device="cpu"
        )
        return merge(adapted), tokenizer, base
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        cause = describe(error).partition("\n")[0]
        raise InputError(f"Cannot load {source}, or the model under it. ({cause})") from None
