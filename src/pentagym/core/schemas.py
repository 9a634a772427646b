"""Check a value against a JSON schema. Schemas are passed as JSON text, so they can be cached."""

import json
from functools import lru_cache
from typing import Any


def first_problem(schema: str, value: Any) -> str | None:
    """Where and how `value` first breaks the schema, or None if it fits.

    A schema's patterns and alternatives can take exponential time, so rewards call this in a
    worker process.
    """
    try:
        error = next(validator(schema).iter_errors(value), None)
    except OverflowError:
        return "a number is too large to check"
    return None if error is None else f"{error.json_path:.100}: {error.message:.200}"


@lru_cache(maxsize=64)
def validator(schema: str) -> Any:
    """The `jsonschema` validator for the draft that the schema names, by default 2020-12."""
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    parsed = json.loads(schema)
    # With an empty registry, jsonschema does not go to the network for a reference.
    return validator_for(parsed, Draft202012Validator)(parsed, registry=Registry())
