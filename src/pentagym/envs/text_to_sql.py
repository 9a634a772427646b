"""Answer a question about a shop with one SQLite query. Graded on its results, on hidden data."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any

import pentagym as pg
from pentagym.envs._shop_database import CATEGORIES, REGIONS, SCHEMA, query

SYSTEM = (
    f"{SCHEMA}\nMonths run from 1 to 12. You may try queries with run_sql. Then reply with one "
    "SQLite query that answers the question, and nothing else."
)
VALUES: dict[str, Any] = {
    "category": CATEGORIES,
    "region": REGIONS,
    "month": range(1, 13),
    "price": range(20, 85, 5),
}
PRODUCTS = "orders JOIN products ON products.id = product_id"
CUSTOMERS = "orders JOIN customers ON customers.id = customer_id"
QUESTIONS = {
    "How many products in the category '{category}' cost more than {price}?": (
        "SELECT COUNT(*) FROM products WHERE category = '{category}' AND price > {price}"
    ),
    "List the ids of the products in the category '{category}' that cost at most {price}.": (
        "SELECT id FROM products WHERE category = '{category}' AND price <= {price}"
    ),
    "How many units in the category '{category}' were ordered in month {month}?": (
        f"SELECT SUM(quantity) FROM {PRODUCTS} WHERE category = '{{category}}' "
        "AND month = {month}"
    ),
    "How many different customers in the region '{region}' ordered in month {month}?": (
        f"SELECT COUNT(DISTINCT customer_id) FROM {CUSTOMERS} WHERE region = '{{region}}' "
        "AND month = {month}"
    ),
    "Give each category ordered in month {month}, with its revenue (price times quantity).": (
        f"SELECT category, SUM(price * quantity) FROM {PRODUCTS} WHERE month = {{month}} "
        "GROUP BY category"
    ),
    "What is the revenue (price times quantity) from '{category}' in the region '{region}'?": (
        f"SELECT SUM(price * quantity) FROM {PRODUCTS} JOIN customers ON customers.id = "
        "customer_id WHERE category = '{category}' AND region = '{region}'"
    ),
    "List the ids of the customers in the region '{region}' with no order in month {month}.": (
        "SELECT id FROM customers WHERE region = '{region}' AND id NOT IN "
        "(SELECT customer_id FROM orders WHERE month = {month})"
    ),
}
# The policy sees only the first. A query that spells out what it saw there fails on the others.
SEEDS = range(5)
SHOWN_ROWS = 10


def run_sql(sql: str) -> str:
    """Run one SELECT, and see its first rows."""
    rows = query(sql, SEEDS[0])
    more = [f"({len(rows)} rows in all)"] if len(rows) > SHOWN_ROWS else []
    return "\n".join([", ".join(map(str, row)) for row in rows[:SHOWN_ROWS]] + more) or "(no rows)"


def same_results(rollout: pg.Rollout) -> pg.Score:
    fenced = re.findall(r"```(?:sql(?:ite)?\b)?(.*?)```", rollout.reply, re.DOTALL | re.IGNORECASE)
    sql = fenced[0] if len(fenced) == 1 else rollout.reply
    for seed in SEEDS:
        expected = query(rollout.task.answer, seed)  # a fault here is the task's, so not a zero
        try:
            if Counter(query(sql, seed)) != Counter(expected):
                return pg.Score(0.0, reasons={"sql": f"wrong rows on database {seed}"})
        except ValueError as error:
            return pg.Score(0.0, reasons={"sql": str(error)})
    return pg.Score(1.0)


def make_tasks() -> Iterator[pg.Task]:
    for question, sql in QUESTIONS.items():
        names = re.findall(r"\{(\w+)\}", question)
        for values in product(*(VALUES[name] for name in names)):
            filled = dict(zip(names, values, strict=True))
            yield pg.Task(question.format(**filled), answer=sql.format(**filled))


def reference(task: pg.Task, messages: list[pg.Message]) -> Any:
    if messages[-1].role == "tool":
        return task.answer
    return {"name": "run_sql", "arguments": {"sql": task.answer}}


tasks, eval_tasks = pg.tasks.split(list(make_tasks()), held_out=0.2)
env = pg.Environment(
    tasks,
    eval_tasks=eval_tasks,
    harness=pg.ToolLoop([run_sql], system=SYSTEM, max_turns=5),
    reward=same_results,
    max_tokens=256,
    reference=reference,
)
