"""Several devices, under `accelerate launch`. Without it, this imports nothing heavy."""

import os

from pentagym.core.errors import InputError


def join_devices() -> None:
    """Call this before any other work. Only the first process returns from it.

    That one does all that a lone process would. The others share in its updates until it ends.
    """
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return
    for name in ("DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise InputError(f"Launch with --multi_gpu or --use_fsdp, not --use_{name.lower()}.")
    from pentagym.trainer import team

    team.join()
