"""Fix a bug in a small Python function, given a failing example. Hidden tests grade the file."""

from functools import partial
from itertools import islice
from random import Random
from typing import Any

import pentagym as pg

# Name: (what it does, its body, its possible bugs as {right text: wrong text}). K is a number.
FUNCTIONS = {
    "count_above": (
        "How many of the numbers are greater than K.",
        "return sum(1 for x in xs if x > K)",
        {"x > ": "x >= ", "sum(1": "sum(x", "in xs": "in set(xs)"},
    ),
    "clamp": (
        "The numbers, with each limited to the range from -K to K.",
        "return [max(-K, min(K, x)) for x in xs]",
        {"max(-": "max(", "min(": "max(", "in xs": "in sorted(xs)"},
    ),
    "window_sums": (
        "The sum of each run of K neighbouring numbers, in order.",
        "return [sum(xs[i : i + K]) for i in range(len(xs) - K + 1)]",
        {" + 1)": ")", "xs[i :": "xs[0 :", "range(": "range(1, "},
    ),
    "largest": (
        "The K largest distinct numbers, largest first.",
        "return sorted(set(xs), reverse=True)[:K]",
        {"set(xs)": "xs", "True": "False", "[:": "[1:"},
    ),
    "chunks": (
        "The numbers in lists of K. The last list may be shorter.",
        "return [xs[i : i + K] for i in range(0, len(xs), K)]",
        {"len(xs)": "len(xs) - 1", "range(0": "range(1", "i + ": "i + 1 + "},
    ),
    "running_total": (
        "The total after each number, starting from K.",
        "total, totals = K, []\nfor x in xs:\n    total += x\n    totals.append(total)\n"
        "return totals",
        {"+=": "=", "append(total)": "append(x)", "return totals": "return total"},
    ),
    "first_multiple": (
        "The index of the first multiple of K, or -1 if there is none.",
        "for i, x in enumerate(xs):\n    if x % K == 0:\n        return i\nreturn -1",
        {"return i": "return x", "== 0": "!= 0", "(xs)": "(xs, 1)", "-1": "0"},
    ),
    "longest_run": (
        "The length of the longest run of neighbouring numbers that are all below K.",
        "best = run = 0\nfor x in xs:\n    run = run + 1 if x < K else 0\n"
        "    best = max(best, run)\nreturn best",
        {"else 0": "else run", "x < ": "x <= ", "return best": "return run"},
    ),
    "rotate": (
        "The numbers rotated K places to the left.",
        "shift = K % len(xs) if xs else 0\nreturn xs[shift:] + xs[:shift]",
        {" + xs[:shift]": "", "xs[:shift]": "xs[:-shift]", "xs[shift:]": "xs[shift + 1 :]"},
    ),
    "count_pairs": (
        "How many pairs of numbers at different positions add up to K.",
        "return sum(a + b == K for i, a in enumerate(xs) for b in xs[i + 1 :])",
        {"i + 1 :": "i + 2 :", "a + b": "a - b", "==": ">="},
    ),
    "drop_close": (
        "The numbers, without any that is less than K away from the last one kept.",
        "kept = []\nfor x in xs:\n    if not kept or abs(x - kept[-1]) >= K:\n"
        "        kept.append(x)\nreturn kept",
        {"kept[-1]": "kept[0]", ">=": ">", "abs(x - kept[-1])": "x - kept[-1]"},
    ),
}
HELD_OUT = ("rotate", "count_pairs", "drop_close")  # whole functions, so recall does not help
CASES = 12


def make_task(names: tuple[str, ...], random: Random) -> pg.Task:
    name, k = random.choice(names), str(random.randint(2, 7))
    purpose, body, bugs = FUNCTIONS[name]
    right, wrong = random.choice(list(bugs.items()))
    fixed, broken = (
        "\n    ".join([f"def {name}(xs):", f'"""{purpose}"""', *text.split("\n")]).replace("K", k)
        + "\n"
        for text in (body, body.replace(right, wrong))
    )
    good, bad = define(name, fixed), define(name, broken)
    # Half of the cases show the bug, so patching in the prompt's one example is not enough.
    inputs = (numbers(random, random.randint(4, 12)) for _ in range(10_000))
    example, *cases = islice((xs for xs in inputs if good(xs) != bad(xs)), 1 + CASES // 2)
    cases += [numbers(random, 2 * size) for size in range(CASES // 2)]
    tests = f"from solution import {name}\n" + "".join(
        f"def test_{i}(): assert {name}({xs}) == {good(xs)}\n" for i, xs in enumerate(cases)
    )
    return pg.Task(
        f"There is a bug in solution.py: {name}({example}) gives {bad(example)}, but should give "
        f"{good(example)}. Fix the file so that the function does what its docstring says.",
        data={"files": {"solution.py": broken}, "tests": tests, "fixed": fixed},
    )


def numbers(random: Random, count: int) -> list[int]:
    return [random.randint(-9, 9) for _ in range(count)]


def define(name: str, source: str) -> Any:
    """Only for the source above. What a model writes runs in the sandbox."""
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope[name]


def reference(task: pg.Task, messages: list[pg.Message]) -> Any:
    if messages[-1].role == "tool":
        return "I fixed the bug."
    arguments = {"path": "solution.py", "content": task.data["fixed"]}
    return {"name": "write_file", "arguments": arguments}


training = tuple(name for name in FUNCTIONS if name not in HELD_OUT)
env = pg.Environment(
    pg.tasks.generate(partial(make_task, training), 400),
    eval_tasks=pg.tasks.generate(partial(make_task, HELD_OUT), 60, seed=1),
    harness=pg.ToolLoop(pg.Workspace, system="Use the tools to fix the code.", max_turns=8),
    reward=pg.reward.unit_tests(),
    reference=reference,
)
