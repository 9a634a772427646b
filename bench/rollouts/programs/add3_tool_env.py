"""add3 for the legacy verifiers, as a ToolEnv."""

from typing import Any

import verifiers as vf
from add3 import MAX_TURNS, add, grade, read_tasks
from datasets import Dataset


async def correct(completion: list[Any], answer: str) -> float:
    return grade(completion[-1]["content"] or "", answer)


def load_environment() -> vf.ToolEnv:
    rows = [{"question": task["prompt"], "answer": task["answer"]} for task in read_tasks()]
    return vf.ToolEnv(
        eval_dataset=Dataset.from_list(rows),
        tools=[add],
        rubric=vf.Rubric(funcs=[correct]),
        max_turns=MAX_TURNS,
    )
