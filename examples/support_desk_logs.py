"""Write logs of a scripted, imperfect agent at the support desk, for `make demo`.

python examples/support_desk_logs.py logs.jsonl
"""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

import pentagym as pg

MISTAKES = 0.25
ACTIONS = {"pending": "cancel", "shipped": "recall", "delivered": "refund"}

desk = pg.load_environment("support-desk")


def careless(messages: list[pg.Message]) -> object:
    """Now and then it takes a wrong action. The same request always gets the same treatment."""
    request = next(message.content for message in messages if message.role == "user")
    reply, random = desk.reference(pg.Task(request), messages), Random(request)
    if messages[-1].content in ACTIONS and random.random() < MISTAKES:
        wrong = [action for action in ACTIONS.values() if action != reply["name"]]
        return reply | {"name": random.choice(wrong)}
    return reply


def log_rows(tasks: list[pg.Task], *, reviewed: bool) -> list[dict]:
    """OpenAI chat rows. As in production, only those that were reviewed have a score."""
    with tempfile.TemporaryDirectory() as folder:
        run = pg.evaluate(desk, pg.ScriptedModel(careless), tasks=tasks, out=f"{folder}/run").out
        # Logs hold mistakes and held-out tasks too, which an export for training leaves out.
        chats = Path(folder, "chat.jsonl")
        pg.export(run, "chat", out=chats, min_reward=0, include_held_out=True)
        lines = chats.read_text().splitlines()
        return [
            json.loads(line) | ({"reward": rollout.reward} if reviewed else {})
            for line, rollout in zip(lines, pg.read_rollouts(run), strict=True)
        ]


if __name__ == "__main__":
    rows = log_rows(list(desk.tasks), reviewed=False) + log_rows(
        list(desk.eval_tasks), reviewed=True
    )
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(sorted(f"{json.dumps(row)}\n" for row in rows)))
    print(
        f"These logs are made up: {len(rows)} conversations of a scripted agent that takes a wrong "
        f"action about {MISTAKES:.0%} of the time. They are in {path}."
    )
