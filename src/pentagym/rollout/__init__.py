"""Stage 3: collecting rollouts, and the run folder that keeps them."""

from pentagym.rollout.evaluate import evaluate
from pentagym.runs.index import read_rollouts
from pentagym.runs.summary import Summary

__all__ = ["Summary", "evaluate", "read_rollouts"]
