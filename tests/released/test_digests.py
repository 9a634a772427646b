"""Every run.json holds such digests, and a run resumes only while they come out the same.

The v1 values in digests.json were computed by Pentagym 0.1. If one differs here, an object's
`__fingerprint__` no longer gives the same name and arguments. Fix that, and not the values.
"""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from released.digest_cases import names_in

import pentagym as pg
from pentagym.rollout.fingerprint import digest
from pentagym.rollout.fingerprint.walker import is_ours, own_settings

PINNED = json.loads(Path(__file__).with_name("digests.json").read_text())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each case's object, or its environment's harness and reward."""
    with names_in(tmp_path_factory.mktemp("own")) as names:
        values = {case: eval(case, names) for case in PINNED}
    return {
        case: [value.harness, value.reward] if isinstance(value, pg.Environment) else [value]
        for case, value in values.items()
    }


def digests(built):
    return {case: list(map(digest, values)) for case, values in built.items()}


def our_objects(value, found):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            our_objects(item, found)
    elif is_ours(type(value)) and not isinstance(value, type) and id(value) not in found:
        found[id(value)] = value
        our_objects(getattr(value, "__dict__", {}), found)
    return found


def test_digests_are_those_that_users_runs_hold(built):
    assert digests(built) == PINNED


def test_a_new_private_attribute_or_a_renamed_internal_changes_no_digest(built, monkeypatch):
    ours = list(our_objects(built, {}).values())
    assert {pg.ToolLoop, pg.Command, pg.MCP, pg.SimulatedUser, pg.Rubric} < set(map(type, ours))
    internal = {type(value) for value in ours if type(value).__name__ not in pg.__all__}
    internal |= {value.func for value in ours if isinstance(value, partial)}
    for value in ours:
        if hasattr(value, "__dict__"):
            monkeypatch.setitem(vars(value), "_added", 1)
    with ExitStack() as undo:
        for code in internal:
            if code.__module__.startswith("pentagym."):
                undo.callback(setattr, code, "__qualname__", code.__qualname__)
                code.__qualname__ = "Renamed"
        assert digests(built) == PINNED


def test_a_users_subclass_counts_by_its_own_attributes_and_not_by_ours(built):
    assert own_settings(*built['Loop(1, "z")']) == {"first": 1, "_last": "z"}


def test_the_current_version_tells_apart_all_that_the_first_did():
    pairs = {tuple(each.split()) for values in PINNED.values() for each in values}
    assert len({current for current, _ in pairs}) == len(pairs)
