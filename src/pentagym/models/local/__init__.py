"""A transformers model in this process. Start with `model`, then `engines`.

Everything here imports torch. Import this package first, since it configures torch's libraries.
"""

import os
from contextlib import suppress
from pathlib import Path

from pentagym.core.errors import require

# By default a torch thread spins for milliseconds while it waits for another. With anything else
# running on the machine, that can make a step twenty times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "50000")

# oneDNN builds a kernel for each shape, and batches bring new shapes without end. The 1,024 that it
# and torch would each keep take up to a gigabyte. One pass needs no more than this.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
os.environ.setdefault("LRU_CACHE_CAPACITY", "384")

# Where Linux gives huge pages only on request, asking saves most of a large tensor's page faults.
with suppress(OSError):
    if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

for _module in ("torch", "transformers", "peft"):
    require(_module, "train")
