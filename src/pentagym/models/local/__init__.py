"""A transformers model in this process. Everything here imports torch."""

from pentagym.core.errors import require

for _module in ("torch", "transformers", "peft"):
    require(_module, "train")
