"""Stage 5: learning from scored rollouts. Torch is imported only once training starts."""

from pentagym.trainer.training import TrainResult, train

__all__ = ["TrainResult", "train"]
