"""Stage 5: learning from rollouts. Torch is imported only once training starts."""

from pentagym.trainer.supervised import SftResult, sft
from pentagym.trainer.training import TrainResult, train

__all__ = ["SftResult", "TrainResult", "sft", "train"]
