"""Stage 4: how good a rollout was."""

from pentagym.reward.actions import final_state, tool_calls_match
from pentagym.reward.choices import multiple_choice
from pentagym.reward.fields import field_f1
from pentagym.reward.judges import judge_group, judge_reference, judge_rubric
from pentagym.reward.maths import math_equal
from pentagym.reward.numeric import number_close
from pentagym.reward.penalties import length_penalty, turn_penalty
from pentagym.reward.rubric import Rubric
from pentagym.reward.schemas import json_schema
from pentagym.reward.text import exact_match, normalized_match
from pentagym.reward.unit_tests import unit_tests

__all__ = [
    "Rubric",
    "exact_match",
    "field_f1",
    "final_state",
    "json_schema",
    "judge_group",
    "judge_reference",
    "judge_rubric",
    "length_penalty",
    "math_equal",
    "multiple_choice",
    "normalized_match",
    "number_close",
    "tool_calls_match",
    "turn_penalty",
    "unit_tests",
]
