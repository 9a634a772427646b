"""Stage 5: learning from rollouts. Torch is imported only once training starts."""

from pentagym.trainer.rl import TrainResult, train
from pentagym.trainer.sft import SftResult, sft

__all__ = ["SftResult", "TrainResult", "sft", "train"]
