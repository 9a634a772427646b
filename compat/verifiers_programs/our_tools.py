"""A multi-turn environment with a tool that has state, and a reward that can fail."""

import pentagym as pg


class Till:
    def __init__(self):
        self.sums = 0

    @pg.tool
    def add(self, a: int, b: int) -> str:
        """Add two integers."""
        self.sums += 1
        return f"TOTAL {a + b}"


def correct(rollout):
    if rollout.reply == "raise":
        raise pg.Failure("the grader is down")
    return float(rollout.reply == f"the sum is {rollout.task.answer}")


def sums(rollout):
    return rollout.state.sums


def env(size: int = 1):
    tasks = [{"prompt": f"What is {n} + 7?", "answer": n + 7} for n in range(size)]
    harness = pg.ToolLoop([Till], system="Add.", max_turns=4)
    reward = pg.Rubric({correct: 1, sums: 0.125})
    return pg.Environment(tasks, harness=harness, reward=reward, max_tokens=200)
