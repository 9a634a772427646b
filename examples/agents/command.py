"""Evaluate or train a program, unchanged.

pentagym train examples/agents/command.py --arg api=anthropic --model NAME
"""

import sys
from typing import Literal

import pentagym as pg


def env(api: Literal["chat", "responses", "anthropic"] = "chat") -> pg.Environment:
    return pg.Environment(
        [pg.Task(f"What is {a} + {b}?", a + b) for a in range(11, 21) for b in range(1, 11)],
        harness=pg.Command([sys.executable, "plain_agent.py", api]),
        reward=pg.reward.exact_match,
        max_tokens=32,
    )
