"""Small environments for the outside trainers, which `trainer_model.py` has learnt to act in."""

import sys
from pathlib import Path

import pentagym as pg

AGENT = Path(__file__).resolve().parent.parent / "examples/agents/plain_agent.py"
TASKS = [pg.Task("What is 2 + 3?", 5, id=f"t{n}") for n in range(4)]
HELD_OUT = [pg.Task("What is 3 + 2?", 5, id=f"e{n}") for n in range(2)]


def add(a: int, b: int) -> str:
    """Add two integers."""
    return f"The sum is {a + b}"


def correct(rollout):
    return float(rollout.reply == rollout.task.answer)


def flaky(rollout):
    """Never 0, so that a failure that was counted as 0 would show."""
    if rollout.sample == 1:
        raise pg.Failure("The grader is down.")
    return 10.0 + rollout.sample


def one_turn(reward):
    return pg.Environment(TASKS, harness=pg.ToolLoop(system="Be brief."), reward=reward)


def with_tool(reward):
    harness = pg.ToolLoop([add], max_turns=3)
    return pg.Environment(TASKS, eval_tasks=HELD_OUT, harness=harness, reward=reward, max_tokens=64)


adder, flaky_adder = with_tool(correct), with_tool(flaky)
brief, flaky_brief = one_turn(correct), one_turn(flaky)
program = pg.Environment(
    TASKS, harness=pg.Command([sys.executable, AGENT, "chat"]), reward=flaky, max_tokens=4
)
