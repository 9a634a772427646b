"""Route real customer messages to one of six teams.

The data is Banking77 (Casanueva et al. 2020, PolyAI, CC BY 4.0): train.csv and test.csv from
https://github.com/PolyAI-LDN/task-specific-datasets.

    pentagym train examples/banking77.py --arg train=train.csv --arg test=test.csv \
        --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import re
from pathlib import Path

import pentagym as pg

TEAMS = (
    "card_arrival",
    "exchange_rate",
    "change_pin",
    "request_refund",
    "lost_or_stolen_card",
    "terminate_account",
)
SYSTEM = (
    f"Route the customer's message to one team: {', '.join(TEAMS)}. Reply with the team's name."
)


def read_tasks(path: Path) -> list[pg.Task]:
    rows = pg.tasks.from_file(path.resolve(), prompt="text", answer="category")
    return [
        pg.Task(f"Message: {row.prompt}\nWhich team?", row.answer, row.id)
        for row in rows
        if row.answer in TEAMS
    ]


def right_team(rollout: pg.Rollout) -> float:
    """The reply names the right team, and no other."""
    reply = re.sub(r"[\s-]+", "_", rollout.reply.lower())
    return float([team for team in TEAMS if team in reply] == [rollout.task.answer])


def env(train: Path, test: Path | None = None) -> pg.Environment:
    """Without `test`, a fifth of `train` is held out: use that for trying out settings."""
    tasks = read_tasks(train)
    tasks, held_out = (tasks, read_tasks(test)) if test else pg.tasks.split(tasks, held_out=0.2)
    harness = pg.ToolLoop(system=SYSTEM)
    return pg.Environment(
        tasks, eval_tasks=held_out, harness=harness, reward=right_team, max_tokens=16
    )
