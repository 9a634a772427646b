"""Read a model's files with transformers, and never run Python that comes with them.

Left to itself, transformers would stop in the middle of a command to ask.
"""

from pathlib import Path
from typing import Any

from pentagym.core.errors import require


def read_network(name: str | Path, dtype: Any) -> Any:
    transformers = require("transformers", "train")
    transformers.utils.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(name, dtype=dtype, trust_remote_code=False)


def read_tokenizer(name: str | Path) -> Any:
    transformers = require("transformers", "train")
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
