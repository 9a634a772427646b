"""Pick the order number out of a customer's message that holds other numbers too."""

import re
from random import Random

import pentagym as pg

OPENINGS = ["Hi,", "Hello,", "Good morning,", "Dear team,", "Quick question:", "Hey there,"]
ORDERS = [
    "order {} has not arrived.",
    "I want to cancel order {}.",
    "my order number is {}.",
    "something was missing from order {}.",
    "please track order #{}.",
]
OTHERS = [
    "my postcode is {}.",
    "I paid invoice {}.",
    "you can call me on extension {}.",
    "my customer number is {}.",
    "I used voucher {}.",
]


def make_task(random: Random) -> pg.Task:
    order, *others = random.sample(range(100, 1000), 3)
    facts = [random.choice(ORDERS).format(order)]
    facts += [text.format(n) for text, n in zip(random.sample(OTHERS, 2), others, strict=True)]
    random.shuffle(facts)
    first, *rest = facts
    message = " ".join([random.choice(OPENINGS), first, *(f[0].upper() + f[1:] for f in rest)])
    return pg.Task(f"{message}\nWhat is the order number?", answer=order)


def correct(rollout: pg.Rollout) -> float:
    return float(re.findall(r"\d+", rollout.reply) == [rollout.task.answer])


tasks, eval_tasks = pg.tasks.split(pg.tasks.generate(make_task, 2000), held_out=0.1)
env = pg.Environment(
    tasks,
    eval_tasks=eval_tasks,
    harness=pg.ToolLoop(system="Reply with the order number and nothing else."),
    reward=correct,
    max_tokens=16,
    reference=lambda task, messages: task.answer,
)
