"""The tool and the check that every contestant uses."""

import json
import os
from pathlib import Path

FUNCTION = {
    "name": "add",
    "description": "Add two integers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": FUNCTION}]
MAX_TURNS = 10


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def grade(reply: str, answer: str) -> float:
    return float(reply.strip() == f"The answer is {answer}.")


def tasks_file() -> Path:
    return Path(os.environ["ADD3_TASKS"])


def read_tasks() -> list[dict[str, str]]:
    return [json.loads(line) for line in tasks_file().read_text().splitlines()]
