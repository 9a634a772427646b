"""Several devices, under `accelerate launch`. Without it, this imports nothing heavy."""

import atexit
import os
from typing import TYPE_CHECKING

from pentagym.core.errors import InputError, require

if TYPE_CHECKING:
    from pentagym.trainer.local.distributed import ProcessGroup

team: "ProcessGroup | None" = None
"""None in a process that trains alone."""


def join_devices() -> None:
    """Call this before any other work. Only the first process returns from it.

    That one does all that a lone process would. The others share in its updates until it ends.
    """
    global team
    if team or "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    for name in ("DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise InputError(f"Launch with --multi_gpu or --use_fsdp, not --use_{name.lower()}.")
    require("pentagym.models.local", "train")  # it sets torch up, so it is imported first
    require("cloudpickle", "train")
    from pentagym.trainer.local.distributed import ProcessGroup

    team = ProcessGroup()
    if team.rank:
        team.follow()
    atexit.register(team.dismiss)
