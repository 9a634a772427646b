"""JSON against a schema."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout, Score
from pentagym.reward import workers
from pentagym.reward.claims import own_words
from pentagym.reward.json_reply import find_json
from pentagym.reward.scoring import Reward, named


def json_schema(schema: Mapping[str, Any]) -> Reward:
    """1 if the one JSON value in the reply fits `schema`. References stay within the schema."""
    from jsonschema import SchemaError

    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema takes a schema as a dict, not {schema!r:.80}.")
    try:
        text = json.dumps(dict(schema), sort_keys=True, allow_nan=False)
        validator = _validator(text)
        validator.check_schema(validator.schema)
    except (TypeError, ValueError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from None
    except SchemaError as error:
        raise InputError(f"The schema is wrong at {error.json_path}: {error.message}") from None
    return named("json_schema", _fits, schema=text)


def first_problem(schema: str, value: Any) -> str | None:
    """Runs in a worker, as a schema's patterns and alternatives can take exponential time."""
    validator = _validator(schema)
    try:
        error = next(validator.iter_errors(value), None)
    except OverflowError:
        return "a number is too large to check"
    return None if error is None else f"{error.json_path:.100}: {error.message:.200}"


def _fits(rollout: Rollout, schema: str) -> Score:
    try:
        value = find_json(own_words(rollout))
    except ValueError as error:
        return Score(0.0, reasons={"json": str(error)})
    try:
        problem = workers.call(__name__, "first_problem", schema, value)
    except workers.TooCostly:
        problem = "the JSON takes too long to check"
    return Score(1.0) if problem is None else Score(0.0, reasons={"json": problem})


@lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(text)
    # With an empty registry, jsonschema does not go to the network for a reference.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())
