"""The agent harness, the recorder and the importer agree on whether an echo is the same reply."""

import json
from contextlib import closing

import pytest

from pentagym.core.dialects.chat import write_message
from pentagym.core.history import match_history
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Turn
from pentagym.gateway.recorder import Recording
from pentagym.models.protocols import Completion, Request
from pentagym.runs.index import read_rollouts
from pentagym.traces.importer import import_traces

HI, DONE = Message("user", "Hi there"), Message("assistant", "Done.")


def text(content):
    return Message("assistant", content)


def call(arguments="{}", name="add", id_="a", content=""):
    return Message("assistant", content, (ToolCall(id_, name, arguments),))


def follow(opening, echo):
    results = [Message("tool", "2", tool_call_id=c.id) for c in echo.tool_calls]
    return [opening, echo, *(results or [Message("user", "More")])]


def harness_joins(reply, later, folder):
    return match_history([Turn(None, (HI,), reply)], later).parent == 0


def recorder_joins(reply, later, folder):
    with closing(Recording(folder, {"model": "m"})) as recording:
        recording.add(Request([HI]), Completion(reply), 1)
        recording.add(Request(later), Completion(DONE), 1)
    return len(list(read_rollouts(folder))) == 1


def importer_joins(reply, later, folder):
    rows = [
        {
            "request": {"messages": list(map(write_message, sent))},
            "response": {"choices": [{"message": write_message(answer)}]},
        }
        for sent, answer in (([HI], reply), (later, DONE))
    ]
    (logs := folder.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    return import_traces(logs, out=folder).conversations == 1


CASES = {
    "a reply trimmed": (text("One.\n"), HI, text(" One."), True),
    "a reply edited": (text("One."), HI, text("Two."), False),
    "keys reordered": (call('{"a": 1, "b": 2}'), HI, call('{"b":2,"a":1}', id_="b"), True),
    "no arguments": (call(""), HI, call("{}", id_="b"), True),
    "1.0 as 1": (call('{"a": [1.0]}'), HI, call('{"a":[1]}', id_="b"), True),
    "true as 1": (call('{"a": true}'), HI, call('{"a": 1}'), False),
    "a lone surrogate": (call(r'{"a": "\ud800"}'), HI, call(r'{"a":"\ud800"}', id_="b"), True),
    "NaN": (call('{"a": NaN}'), HI, call('{"a":NaN}', id_="b"), True),
    "huge integers": (call(f'{{"a": {10**30}}}'), HI, call(f'{{"a": {10**30 + 1}}}'), False),
    "text dropped and new ids": (call(content="Adding."), HI, call(id_="b"), True),
    "an input respaced": (text("One."), Message("user", "Hi\nthere"), text("One."), False),
}


@pytest.mark.parametrize("joins", [harness_joins, recorder_joins, importer_joins])
@pytest.mark.parametrize("case", CASES)
def test_one_rule_says_whether_an_echo_is_the_same_reply(case, joins, tmp_path):
    reply, opening, echo, same = CASES[case]
    assert joins(reply, follow(opening, echo), tmp_path / "run") == same


def test_edited_text_beside_a_call_forks_a_live_conversation_but_not_a_log(tmp_path):
    reply, later = call(content="Adding."), follow(HI, call(content="Something else."))
    assert not harness_joins(reply, later, None)
    assert not recorder_joins(reply, later, tmp_path / "recorded")
    assert importer_joins(reply, later, tmp_path / "imported")


@pytest.mark.parametrize(
    ("reply", "echo"),
    [(text("if a:\n  b\nc"), text("if a:\n  b\n  c")), (call(name="Add"), call(id_="b"))],
)
def test_spacing_and_case_may_change_live_but_tell_logged_replies_apart(reply, echo, tmp_path):
    assert harness_joins(reply, follow(HI, echo), None)
    assert recorder_joins(reply, follow(HI, echo), tmp_path / "recorded")
    assert not importer_joins(reply, follow(HI, echo), tmp_path / "imported")


def test_a_live_input_is_never_replaced_by_one_with_other_white_space(tmp_path):
    later = follow(Message("user", "  " + HI.content), DONE)
    assert not harness_joins(DONE, later, None)
    assert not recorder_joins(DONE, later, tmp_path / "recorded")


def test_the_closest_of_several_matching_turns_wins():
    padded = Message("user", HI.content + " ")
    turns = [Turn(None, (opening,), DONE) for opening in (HI, padded)]
    assert match_history(turns, follow(HI, DONE)).parent == 0
    turns = [Turn(None, (HI,), call(id_=id_, content="Adding.")) for id_ in "ab"]
    assert match_history(turns, follow(HI, call(id_="a"))).parent == 0
