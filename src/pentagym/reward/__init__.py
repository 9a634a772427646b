"""Stage 4: how good a rollout was."""

from pentagym.reward.rubric import Rubric

__all__ = ["Rubric"]
