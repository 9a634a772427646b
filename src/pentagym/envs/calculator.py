"""Generated word problems with large numbers, and a calculator to solve them with."""

import ast
import operator
from fractions import Fraction
from random import Random
from typing import Any

import pentagym as pg

SYSTEM = "Use the calculator for arithmetic. End with the answer, as in: Answer: 42"
PROBLEMS = {
    "A depot has {a} crates of {b} bolts each, and {c} loose bolts. How many bolts has it?": (
        "{a} * {b} + {c}"
    ),
    "A farm packs {a} trays of {b} eggs, and {c} eggs break. How many are left?": "{a} * {b} - {c}",
    "A hall sells {a} tickets online and {b} at the door, for {c} cents each. How many cents does "
    "it take?": "({a} + {b}) * {c}",
    "A mill makes {a} sheets an hour for {b} hours, in each of {c} plants. How many sheets is "
    "that?": "{a} * {b} * {c}",
    "{ab} seeds are shared equally among {b} plots. Each plot then gets {c} more. How many seeds "
    "has each plot?": "{ab} / {b} + {c}",
}
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
MAX_CHARACTERS, MAX_POWER, MAX_BITS = 200, 100, 1000


def calculate(expression: str) -> str:
    """Work out an expression of numbers, brackets and + - * / // % **."""
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"the expression is over {MAX_CHARACTERS} characters")
    result = value_of(ast.parse(expression.strip(), mode="eval").body)
    return str(result) if result.denominator == 1 else f"{float(result):.12g}"


def value_of(node: ast.expr) -> Fraction:
    """Nothing is executed, and every step is bounded, so that 9**9**9 is refused at once."""
    match node:
        case ast.Constant(value=int() | float() as number):
            result = Fraction(str(number))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            result = OPERATORS[type(op)](value_of(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            a, b = value_of(left), value_of(right)
            if isinstance(op, ast.Pow) and (b.denominator != 1 or abs(b) > MAX_POWER):
                raise ValueError(f"a power must be a whole number up to {MAX_POWER}")
            result = OPERATORS[type(op)](a, b)
        case _:
            raise ValueError("only numbers, brackets and + - * / // % ** are allowed")
    if max(result.numerator.bit_length(), result.denominator.bit_length()) > MAX_BITS:
        raise ValueError("the result has too many digits")
    return Fraction(result)


def make_task(random: Random) -> pg.Task:
    a, b, c = random.sample(range(101, 1000), 3)
    problem = random.choice(list(PROBLEMS.items()))
    question, expression = (text.format(a=a, b=b, c=c, ab=a * b) for text in problem)
    return pg.Task(question, answer=calculate(expression), data={"expression": expression})


def reference(task: pg.Task, messages: list[pg.Message]) -> Any:
    if messages[-1].role == "tool":
        return f"Answer: {messages[-1].content}"
    return {"name": "calculate", "arguments": {"expression": task.data["expression"]}}


tasks, eval_tasks = pg.tasks.split(pg.tasks.generate(make_task, 1000), held_out=0.15)
env = pg.Environment(
    tasks,
    eval_tasks=eval_tasks,
    harness=pg.ToolLoop([calculate], system=SYSTEM, max_turns=5),
    reward=pg.reward.number_close(),
    max_tokens=256,
    reference=reference,
)
