"""Stage 5: learning from rollouts. Start with `loop`, whose `_step` is one RL step.

`rl` and `sft` are the two commands, `algorithms` has the advantages and losses, and `backend` is
the protocol under both. Only `local/` and `export/` import torch.

`pentagym.trainer.sft` is the function, and hides the module of that name. Import from the module
with `from pentagym.trainer.sft import ...`.
"""

from pentagym.trainer.rl import TrainResult, train
from pentagym.trainer.sft import SftResult, sft

__all__ = ["SftResult", "TrainResult", "sft", "train"]
