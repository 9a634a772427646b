import re

import pentagym as pg

FACTS = ["Order {order} cost ${price}.", "${price} was paid for order {order}."]


def make_task(n: int) -> dict:
    order, price = 10 + n // 2, 2 + n % 7
    fact = FACTS[n % 2].format(order=order, price=price)
    return {"prompt": f"{fact} Reply with its order number.", "answer": order}


def correct(rollout: pg.Rollout) -> float:
    return float(re.findall(r"\d+", rollout.reply) == [rollout.task.answer])


tasks = [make_task(n) for n in range(180)]
env = pg.Environment(tasks[:140], eval_tasks=tasks[140:], reward=correct, max_tokens=8)
