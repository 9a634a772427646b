"""Scripted policies that are sometimes right, for both sides' runners.

Each takes the opening text and the turn's number, and returns its calls as (name, arguments).
"""

import re


def echo(opening, turn):
    """The scaffold pays for the length of a message. Its tasks differ only by the prompt here."""
    size = _numbers(opening)[0]
    return [("act", {"message": "x" * (size + turn)})] if turn < 2 else []


def quiz(opening, turn):
    a, b = _numbers(opening)
    return [("submit", {"value": a * b + (a % 3 == 0)})]


def counter(opening, turn):
    """The third call comes after the end, and would change the reward."""
    goal = _numbers(opening)[0]
    amounts = [goal - 4, 4 + goal % 3, 5]
    return [("add", {"amount": amount}) for amount in amounts]


def adder(opening, turn):
    a, b = _numbers(opening)
    if turn == 0:
        return [("add", {"a": a, "b": b})]
    return [("pentagym_reply", {"text": str(a + b + a % 2)})]


def _numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]
