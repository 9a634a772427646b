"""The support desk with a simulated customer, who gives the order number only when asked."""

import os
import re
from dataclasses import replace
from random import Random
from typing import Any

import pentagym as pg
from pentagym.envs import support_desk as desk

OPENINGS = [
    "I no longer want the {} I bought.",
    "I ordered a {} by mistake.",
    "I changed my mind about my {}.",
]
SCENARIO = (
    "You bought a {item} and no longer want it. Your order number is {order}. You do not know "
    "where the parcel is. Any of a cancellation, a recall or a refund meets your goal."
)


def with_scenario(task: pg.Task) -> pg.Task:
    opening = Random(task.id).choice(OPENINGS).format(task.data["item"])
    return replace(
        task, prompt=opening, data={**task.data, "scenario": SCENARIO.format(**task.data)}
    )


def scripted_customer(messages: list[pg.Message]) -> str:
    """Gives the number when asked for it, and leaves at any other reply."""
    scenario, heard = messages[0].content, messages[-1].content.lower()
    if re.search(r"order (number|id)|(which|what) order", heard) and not re.search(r"\d", heard):
        return "It is order {}.".format(re.findall(r"order number is (\d+)", scenario)[0])
    return "[END]"


def reference(task: pg.Task, messages: list[pg.Message]) -> Any:
    if any(message.content in desk.DONE.values() for message in messages[:-1]):
        return "Goodbye."  # a customer played by a model may keep talking
    if not any(re.search(r"\d", m.content) for m in messages if m.role == "user"):
        return "What is your order number?"
    return desk.reference(task, messages)


def customer(model: str | None, base_url: str | None, key_env: str | None) -> Any:
    if (base_url and not model) or (key_env and not base_url):
        raise pg.InputError("user_base_url needs user_model, and user_key_env needs both.")
    if key_env and not os.environ.get(key_env):
        raise pg.InputError("user_key_env takes the name of a variable, and that one is not set.")
    if model and base_url:
        return pg.Endpoint(model, base_url, api_key=key_env and os.environ[key_env])
    return model or pg.ScriptedModel(scripted_customer)


def env(
    user_model: str | None = None, user_base_url: str | None = None, user_key_env: str | None = None
) -> pg.Environment:
    return pg.Environment(
        [with_scenario(task) for task in desk.TRAINING],
        eval_tasks=[with_scenario(task) for task in desk.HELD_OUT],
        harness=pg.ToolLoop(
            desk.Desk,
            system=f"Ask for the order number. {desk.SYSTEM}",
            max_turns=8,
            user=pg.SimulatedUser(customer(user_model, user_base_url, user_key_env)),
        ),
        reward=desk.env.reward,
        max_tokens=64,
        reference=reference,
    )
