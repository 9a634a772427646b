"""Stage 3: collecting rollouts.

`runner` runs one attempt, `collect` runs and saves many, and `evaluate` is `pentagym eval`.
"""

from pentagym.rollout.evaluate import evaluate
from pentagym.runs.index import read_rollouts
from pentagym.runs.summary import Summary

__all__ = ["Summary", "evaluate", "read_rollouts"]
