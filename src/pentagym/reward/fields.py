"""Score an extraction field by field."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pentagym.core.rollout import Rollout, Score
from pentagym.reward.claims import own_words
from pentagym.reward.expected import expected_json, unusable
from pentagym.reward.json_reply import find_json

_WANTED = "a JSON object"
# With a leading zero it is a code, not a number.
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")


def field_f1(rollout: Rollout) -> Score:
    """F1 between the fields of the JSON object in the reply and those of `task.answer`."""
    answer = expected_json(rollout.task, _WANTED)
    if not isinstance(answer, Mapping):
        raise unusable(rollout.task, _WANTED)
    try:
        found = find_json(own_words(rollout))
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
