"""Short prompts and one-word replies: a small model learns this in minutes on a CPU."""

import re

import pentagym as pg

COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
THINGS = ["box", "hat", "car", "door", "cup", "ball", "bag", "wall", "pen", "boat", "kite", "shoe"]
NEW_THINGS = ["lamp", "chair", "coat", "bike", "fence", "plate"]


def tasks(things: list[str]) -> list[pg.Task]:
    return [pg.Task(f"{colour} {thing}", colour) for thing in things for colour in COLOURS]


def begins_with_the_colour(rollout: pg.Rollout) -> float:
    return float(re.findall(r"\w+", rollout.reply.lower())[:1] == [rollout.task.answer])


env = pg.Environment(
    tasks(THINGS),
    eval_tasks=tasks(NEW_THINGS),
    harness=pg.ToolLoop(system="Name the colour."),
    reward=begins_with_the_colour,
    max_tokens=2,
)
