"""Stage 3: collecting rollouts, and the run folder that keeps them."""

from pentagym.rollout.evaluation import evaluate
from pentagym.rollout.stored import read_rollouts
from pentagym.rollout.summary import Summary

__all__ = ["Summary", "evaluate", "read_rollouts"]
