"""GSM8K's grade-school maths problems, from the Hugging Face Hub, with a calculator."""

import re
from pathlib import Path
from typing import Any

import pentagym as pg
from pentagym.envs.calculator import SYSTEM, calculate


def reference(task: pg.Task, messages: list[pg.Message]) -> Any:
    """Follows the worked solution, which marks each sum as <<2*3=6>> and ends in `#### 6`."""
    sums = re.findall(r"<<([^=<>]+)=", task.answer)
    if sums and messages[-1].role == "user":
        return [{"name": "calculate", "arguments": {"expression": text}} for text in sums]
    return f"Answer: {task.answer.rpartition('####')[2].strip()}"


def env(dataset: str = "openai/gsm8k") -> pg.Environment:
    """`dataset` may also be a local copy of the data set's repository."""
    # A relative folder would otherwise be looked for beside this file.
    name = str(Path(dataset).resolve()) if Path(dataset).is_dir() else dataset
    return pg.Environment(
        pg.tasks.from_hub(name, config="main", split="train"),
        eval_tasks=pg.tasks.from_hub(name, config="main", split="test"),
        harness=pg.ToolLoop([calculate], system=SYSTEM, max_turns=12),
        reward=pg.reward.math_equal,
        max_tokens=512,
        reference=reference,
    )
