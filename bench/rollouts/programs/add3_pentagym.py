"""add3 for Pentagym, as a user would write it: an ordinary tool and an ordinary reward."""

from add3 import MAX_TURNS, add, grade, tasks_file

import pentagym as pg


def correct(rollout: pg.Rollout) -> float:
    return grade(rollout.reply, rollout.task.answer)


env = pg.Environment(
    tasks=tasks_file(), harness=pg.ToolLoop([add], max_turns=MAX_TURNS), reward=correct
)
