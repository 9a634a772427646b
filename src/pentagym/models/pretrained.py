"""A model's files: find them, identify them, and read them with transformers.

Python that comes with a model is never run. Without `trust_remote_code=False`, transformers would
stop in the middle of a command to ask.
"""

import hashlib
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


def read_network(name: str | Path, dtype: Any) -> Any:
    transformers = require("transformers", "train")
    transformers.utils.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(name, dtype=dtype, trust_remote_code=False)


def read_tokenizer(name: str | Path) -> Any:
    transformers = require("transformers", "train")
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
