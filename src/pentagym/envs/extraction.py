"""Turn a note about an invoice into JSON, leaving out its distractions. Graded field by field."""

import json
from datetime import date, timedelta
from random import Random

import pentagym as pg

SYSTEM = (
    "Reply with one JSON object with these keys: invoice (its id), due (YYYY-MM-DD), total (a "
    "number), currency (EUR, GBP or USD) and purchase_order (its id, or null if there is none)."
)
CURRENCIES = {"EUR": "{} euros", "GBP": "£{}", "USD": "${}"}
DATES = ["%Y-%m-%d", "%d %B %Y", "%B %d, %Y"]
OPENINGS = ["Please find invoice {} attached.", "This is a reminder about invoice {}."]
# Each fact has a look-alike, so that a value of the right shape is not enough.
FACTS = {
    "due": ["Payment is due on {}.", "Please pay by {}."],
    "sent": ["The goods were sent on {}.", "It was issued on {}."],
    "total": ["The total is {}.", "You owe {} in all."],
    "shipping": ["Shipping, which is included, came to {}.", "The included tax is {}."],
    "purchase_order": ["It is for purchase order {}.", "Your purchase order was {}."],
    "replaces": ["It replaces invoice {}.", "Invoice {} is already paid."],
}


def make_task(random: Random) -> pg.Task:
    invoice, older, order = random.sample(range(10_000, 100_000), 3)
    due = date(2025, 1, 1) + timedelta(random.randrange(730))
    total, currency = random.randrange(10_000, 900_000) / 100, random.choice(list(CURRENCIES))
    values = {
        "due": due.strftime(random.choice(DATES)),
        "sent": (due - timedelta(random.randint(7, 60))).strftime(random.choice(DATES)),
        "total": CURRENCIES[currency].format(f"{total:,.2f}"),
        "shipping": CURRENCIES[currency].format(f"{random.randrange(300, 2000) / 100:.2f}"),
        "purchase_order": random.choice([f"PO-{order}", None]),
        "replaces": f"INV-{older}",
    }
    facts = [random.choice(FACTS[key]).format(text) for key, text in values.items() if text]
    random.shuffle(facts)
    answer = {
        "invoice": f"INV-{invoice}",
        "due": due.isoformat(),
        "total": total,
        "currency": currency,
        "purchase_order": values["purchase_order"],
    }
    return pg.Task(" ".join([random.choice(OPENINGS).format(answer["invoice"]), *facts]), answer)


tasks, eval_tasks = pg.tasks.split(pg.tasks.generate(make_task, 1000), held_out=0.15)
env = pg.Environment(
    tasks,
    eval_tasks=eval_tasks,
    harness=pg.ToolLoop(system=SYSTEM),
    reward=pg.reward.field_f1,
    max_tokens=128,
    reference=lambda task, messages: json.dumps(task.answer),
)
