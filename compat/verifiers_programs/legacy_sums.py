"""What goes into the package that the legacy `vf-init` scaffolds."""

import verifiers as vf
from datasets import Dataset


def add(a: int, b: int) -> str:
    """Add two integers."""
    return str(a + b)


def correct(completion, answer):
    return float(completion[-1]["content"] == answer)


def used_tool(completion):
    return float(any(message["role"] == "tool" for message in completion))


def sums(numbers):
    rows = [{"question": f"What is {n} + 7?", "answer": str(n + 7)} for n in numbers]
    return Dataset.from_list(rows)


def load_environment(size: int = 2, system: str = "Add."):
    print("What a package prints is not a message.")
    return vf.ToolEnv(
        dataset=sums(range(100, 100 + size)),
        eval_dataset=sums(range(size)),
        system_prompt=system,
        tools=[add],
        rubric=vf.Rubric(funcs=[correct, used_tool], weights=[1.0, 0.25]),
        max_turns=3,
    )
