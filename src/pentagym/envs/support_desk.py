"""Look up a customer's order, then cancel, recall or refund it. Graded on the final state."""

import re
from operator import attrgetter
from random import Random
from typing import Any

import pentagym as pg

SYSTEM = (
    "Look up the order. If it is pending, cancel it. If shipped, recall it. "
    "If delivered, refund it. Then tell the customer."
)
ACTIONS = {"pending": "cancel", "shipped": "recall", "delivered": "refund"}
DONE = {"cancel": "cancelled", "recall": "recalled", "refund": "refunded"}
ITEMS = ["lamp", "kettle", "chair", "phone", "jacket", "printer", "rug", "camera"]
# No wording gives the status away, so the order has to be looked up.
REQUESTS = [
    "I no longer want order {order}.",
    "Order {order} was a mistake. Can you undo it?",
    "I changed my mind about the {item}, order {order}.",
    "Please take back order {order}. I do not need the {item}.",
    "I found a cheaper {item}. My order number is {order}.",
]


class Desk:
    """Like a real back office, it carries out a wrong action too, and none can be undone."""

    def __init__(self, task: pg.Task) -> None:
        self.statuses = {int(task.data["order"]): task.data["status"]}
        self.ledger: list[str] = []

    @pg.tool
    def lookup(self, order: int) -> str:
        """Get an order's status."""
        return str(self.statuses.get(order, "Error: no such order."))

    @pg.tool
    def cancel(self, order: int) -> str:
        """Cancel an order."""
        return self._record("cancel", order)

    @pg.tool
    def recall(self, order: int) -> str:
        """Recall a parcel."""
        return self._record("recall", order)

    @pg.tool
    def refund(self, order: int) -> str:
        """Refund an order."""
        return self._record("refund", order)

    def _record(self, action: str, order: int) -> str:
        if order not in self.statuses:
            return "Error: no such order."
        self.statuses[order] = DONE[action]
        self.ledger.append(f"{action} {order}")
        return DONE[action]


def make_task(order: int) -> pg.Task:
    random = Random(order)
    status, item = random.choice(list(ACTIONS)), random.choice(ITEMS)
    return pg.Task(
        random.choice(REQUESTS).format(order=order, item=item),
        answer=[f"{ACTIONS[status]} {order}"],
        id=f"order-{order}",
        data={"order": order, "status": status, "item": item},
    )


def closing_reply(rollout: pg.Rollout) -> float:
    """Without this gate, a policy that falls silent or never stops would be paid in full."""
    if not rollout.reply.strip():
        return 0.0
    return float(rollout.turns[-1].stop == "end" and not rollout.turns[-1].reply.tool_calls)


def reference(task: pg.Task, messages: list[pg.Message]) -> Any:
    """It reads only the conversation, as a model must."""
    said = " ".join(message.content for message in messages if message.role == "user")
    order, last = int(re.findall(r"\d+", said)[0]), messages[-1]
    if last.role == "user":
        return {"name": "lookup", "arguments": {"order": order}}
    if last.content in ACTIONS:
        return {"name": ACTIONS[last.content], "arguments": {"order": order}}
    return f"Your order is {last.content}."


TASKS = [make_task(order) for order in Random(0).sample(range(100, 1000), 900)]
TRAINING, HELD_OUT = TASKS[:700], TASKS[700:]
env = pg.Environment(
    TRAINING,
    eval_tasks=HELD_OUT,
    harness=pg.ToolLoop(Desk, system=SYSTEM, max_turns=4),
    reward=pg.Rubric([pg.reward.final_state(attrgetter("ledger"))], gates=[closing_reply]),
    max_tokens=64,
    reference=reference,
)
