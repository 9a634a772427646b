"""Route real customer messages to one of six teams.

The data is Banking77 (Casanueva et al. 2020, PolyAI, CC BY 4.0): train.csv and test.csv from
https://github.com/PolyAI-LDN/task-specific-datasets.

    pentagym train examples/banking77.py --arg train=train.csv --arg test=test.csv \
        --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from pathlib import Path

import pentagym as pg

# RL cannot learn an answer that the model never tries, so the prompt shows each team once. These
# messages are made up, not taken from the data.
TEAMS = {
    "card_arrival": "The card I ordered has not come yet.",
    "exchange_rate": "How many euros do I get for a pound?",
    "change_pin": "I would like a new PIN.",
    "request_refund": "I want my money back for this purchase.",
    "lost_or_stolen_card": "Somebody took my wallet.",
    "terminate_account": "Please close my account.",
}
SHOWN = [pg.Message("system", f"Route each message to one team: {', '.join(TEAMS)}.")]
for team, example in TEAMS.items():
    SHOWN += [pg.Message("user", example), pg.Message("assistant", team)]


def read_tasks(path: Path) -> list[pg.Task]:
    rows = pg.tasks.from_file(path.resolve(), prompt="text", answer="category")
    return [pg.Task([*SHOWN, *r.messages], r.answer, r.id) for r in rows if r.answer in TEAMS]


def right_team(rollout: pg.Rollout) -> float:
    """The reply names the right team, and no other."""
    reply = "_".join(rollout.reply.lower().split())
    return float([team for team in TEAMS if team in reply] == [rollout.task.answer])


def env(train: Path, test: Path | None = None) -> pg.Environment:
    """Without `test`, a fifth of `train` is held out: use that for trying out settings."""
    tasks = read_tasks(train)
    tasks, held_out = (tasks, read_tasks(test)) if test else pg.tasks.split(tasks, held_out=0.2)
    return pg.Environment(tasks, eval_tasks=held_out, reward=right_team, max_tokens=12)
