"""Look at a picture of one colour's name in another colour's ink, and name the ink."""

import math
import re
from random import Random

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

import pentagym as pg

QUESTION = "What color is the word printed in? Answer with one word."
INKS = {
    "red": (210, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 70, 210),
    "yellow": (235, 205, 40),
}


def make_task(random: Random) -> pg.Task:
    answer, word = random.sample(list(INKS), 2)
    ink = tuple(value + random.randint(-20, 20) for value in INKS[answer])
    centre = random.randint(123, 133), random.randint(90, 166)
    font = PIL.ImageFont.load_default(random.randint(50, 58))
    picture = PIL.Image.new("RGB", (256, 256), "white")
    PIL.ImageDraw.Draw(picture).text(centre, word.upper(), ink, font, "mm", stroke_width=2)
    prompt: list[str | pg.Image] = [pg.Image(picture), QUESTION]
    return pg.Task(prompt, answer, data={"word": word})


def colours_in(reply: str) -> set[str]:
    return set(re.findall(r"\w+", reply.lower())) & set(INKS)


def correct(rollout: pg.Rollout) -> float:
    """Any wording will do, if it names that colour and no other."""
    return float(colours_in(rollout.reply) == {rollout.task.answer})


def reference(task: pg.Task, messages: list[pg.Message]) -> str:
    """It reads the picture: after the paper, the ink is the commonest colour."""
    _, ink = sorted(messages[-1].images[0].pil().getcolors(2**16) or [])[-2]
    assert isinstance(ink, tuple)
    return min(INKS, key=lambda name: math.dist(INKS[name], ink))


# Few, as each picture costs a pass of the vision tower.
tasks, eval_tasks = pg.tasks.generate(make_task, 48), pg.tasks.generate(make_task, 50, seed=1)
env = pg.Environment(
    tasks, eval_tasks=eval_tasks, reward=correct, max_tokens=8, reference=reference
)
