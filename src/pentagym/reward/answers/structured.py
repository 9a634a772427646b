"""Rewards for a JSON reply: whether it fits a schema, and which of its fields are right."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pentagym.core import schemas
from pentagym.core.description import named
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout, Score
from pentagym.reward.answers.values import expected_json, find_json, unusable
from pentagym.reward.code import workers
from pentagym.reward.reply import own_text
from pentagym.reward.scoring import Reward

_WANTED = "a JSON object"
# With a leading zero it is a code, not a number.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")


def json_schema(schema: Mapping[str, Any]) -> Reward:
    """1 if the one JSON value in the reply fits `schema`. References stay within the schema."""
    from jsonschema import SchemaError

    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema takes a schema as a dict, not {schema!r:.80}.")
    try:
        text = json.dumps(dict(schema), sort_keys=True, allow_nan=False)
        validator = schemas.validator(text)
        validator.check_schema(validator.schema)
    except (TypeError, ValueError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from None
    except SchemaError as error:
        raise InputError(f"The schema is wrong at {error.json_path}: {error.message}") from None
    return named("json_schema", _fits, schema=text)


def _fits(rollout: Rollout, schema: str) -> Score:
    try:
        value = find_json(own_text(rollout))
    except ValueError as error:
        return Score(0.0, reasons={"json": str(error)})
    try:
        problem = workers.call(schemas.__name__, "first_problem", schema, value)
    except workers.TooCostly:
        problem = "the JSON takes too long to check"
    return Score(1.0) if problem is None else Score(0.0, reasons={"json": problem})


def field_f1(rollout: Rollout) -> Score:
    """F1 between the fields of the JSON object in the reply and those of `task.answer`."""
    answer = expected_json(rollout.task, _WANTED)
    if not isinstance(answer, Mapping):
        raise unusable(rollout.task, _WANTED)
    try:
        found = find_json(own_text(rollout))
        if not isinstance(found, dict):
            raise ValueError("the JSON is not an object")
    except ValueError as error:
        return Score(0.0, {"precision": 0.0, "recall": 0.0}, {"json": str(error)})
    expected, offered = Counter(_fields(answer)), Counter(_fields(found))
    right, total = (expected & offered).total(), expected.total() + offered.total()
    if not total:
        return Score(1.0, {"precision": 1.0, "recall": 1.0})
    precision, recall = right / (offered.total() or 1), right / (expected.total() or 1)
    return Score(2 * right / total, {"precision": precision, "recall": recall})


def _fields(value: Any, path: tuple[str | None, ...] = ()) -> Iterator[Hashable]:
    """Each value with its path. A list's items share a path, so their order does not count."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _fields(item, (*path, str(key)))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            # An item is right or wrong as a whole, or values could be swapped between items.
            if inner := frozenset(Counter(_fields(item)).items()):
                yield (*path, None), inner
    elif value is not None and (plain := _plain(value)) != "":
        yield path, plain


def _plain(value: Any) -> Hashable:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Decimal(str(value))
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return Decimal(text) if _NUMBER.fullmatch(text) else text
