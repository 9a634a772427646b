"""Evaluate or train a program, unchanged.

pentagym train examples/agents/command.py --arg api=anthropic --model NAME
"""

import sys
from random import Random
from typing import Literal

import pentagym as pg


def make_task(random: Random) -> pg.Task:
    a, b = random.randint(1, 20), random.randint(1, 20)
    return pg.Task(f"What is {a} + {b}?", a + b)


def env(api: Literal["chat", "responses", "anthropic"] = "chat") -> pg.Environment:
    return pg.Environment(
        pg.tasks.generate(make_task, 100),
        harness=pg.Command([sys.executable, "plain_agent.py", api]),
        reward=pg.reward.exact_match,
        max_tokens=32,
    )
