"""A transformers model in this process. Everything here imports torch."""

import os

from pentagym.core.errors import require

# By default a torch thread spins for milliseconds while it waits for another. With anything else
# running on the machine, that can make a step twenty times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "50000")

for _module in ("torch", "transformers", "peft"):
    require(_module, "train")
