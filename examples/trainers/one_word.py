"""Short prompts and one-word replies: a small model learns this in minutes on a CPU."""

import re

import pentagym as pg

COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
THINGS = ["box", "hat", "car", "door", "cup", "ball", "bag", "wall", "pen", "boat", "kite", "shoe"]
NEW_THINGS = ["lamp", "chair", "coat", "bike", "fence", "plate"]


def tasks(things: list[str]) -> list[pg.Task]:
    return [pg.Task(f"The {t} is {c}. What colour is it?", c) for t in things for c in COLOURS]


def says_only_the_colour(rollout: pg.Rollout) -> float:
    return float(re.findall(r"\w+", rollout.reply.lower()) == [rollout.task.answer])


env = pg.Environment(
    tasks(THINGS),
    eval_tasks=tasks(NEW_THINGS),
    harness=pg.ToolLoop(system="Answer in one word."),
    reward=says_only_the_colour,
    max_tokens=3,
)
