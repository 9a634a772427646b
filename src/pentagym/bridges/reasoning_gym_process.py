"""The calls to reasoning-gym that run in other processes: making tasks, and scoring answers.

They are apart from the bridge so that those processes import little.
"""

import ast
import dataclasses
import json
import math
import random
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import pydantic

from pentagym.core.errors import describe


@cache
def dataset(name: str, settings: str) -> Any:
    """`settings` is a JSON object of the generator's config."""
    from reasoning_gym.factory import DATASETS, create_dataset

    fields = dataclasses.fields(DATASETS[name][1])
    kinds: dict[str, Any] = {field.name: field.type for field in fields}
    config = {
        key: pydantic.TypeAdapter(kinds[key]).validate_python(value)
        for key, value in json.loads(settings).items()
    }
    if config.get("size", 1) < 1:
        raise ValueError("size must be 1 or more")
    return create_dataset(name, **config)


def score(
    name: str, settings: str, answer: str | None, question: str, oracle: Any, metadata: str
) -> tuple[float, str | None]:
    """The score, and why the scorer could not read the answer, if it could not."""
    entry = {"question": question, "answer": oracle, "metadata": ast.literal_eval(metadata)}
    scorer = dataset(name, settings).score_answer
    try:
        return float(scorer(answer, entry)), None
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        # As a failure, a malformed answer would escape the penalty that a wrong one gets. If the
        # task is broken instead, this raises too. A task with no answer gets an empty plan.
        scorer(oracle if isinstance(oracle, str) else "[]", entry)
        return 0.0, f"The scorer could not read the answer: {describe(error)}"


def _plain(value: Any) -> Any:
    """Convert to types that have a Python literal. JSON would lose tuples that scorers compare."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return _plain(value.tolist())
    finite = type(value) is float and math.isfinite(value)
    return value if finite or value is None or type(value) in (str, int, bool) else str(value)


def task_lines(name: str, settings: str) -> Iterator[str]:
    made = dataset(name, settings)
    for index in range(len(made)):
        random.seed(made.seed + index)  # some use the shared generator, and never seed it
        entry = _plain(made[index])
        yield json.dumps([entry["question"], entry["answer"], repr(entry["metadata"])])


if __name__ == "__main__":
    out, sys.stdout = sys.stdout, sys.stderr  # what a generator prints must not pass for a task
    try:
        out.writelines(f"{line}\n" for line in task_lines(*sys.argv[1:]))
    except Exception as error:
        sys.exit(" ".join(describe(error).split()))
