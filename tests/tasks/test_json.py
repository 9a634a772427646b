import json

import pytest

from pentagym.core.messages import Message, ToolCall
from pentagym.core.task import Task
from pentagym.tasks import from_file

ROWS = [{"prompt": "é\u2028a", "answer": "007", "n": 1.5}, {"prompt": "b", "answer": [1, {"k": 2}]}]
TASKS = [Task("é\u2028a", "007", "0", {"n": 1.5}), Task("b", [1, {"k": 2}], "1")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", LINES),
        ("t.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n\ufeff")),
        ("t.jsonl", LINES.encode("utf-16")),
        ("t.jsonl", json.dumps(ROWS)),
        ("t.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("t.json", LINES),
        ("t.txt", LINES),
        ("t.json", json.dumps(ROWS, indent=1)),
        ("t.json", json.dumps({"tags": ["x"], "by": [{"name": "A"}], "rows": ROWS, "version": 2})),
    ],
)
def test_every_layout_gives_the_same_tasks(save, name, content):
    assert list(from_file(save(name, content))) == TASKS


@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
@pytest.mark.parametrize("typed", ["1.50", "1e3", "1E+400", "1" * 25, "0", "true", "false"])
def test_scalars_stay_as_typed(save, name, typed):
    (task,) = from_file(save(name, f'{{"prompt": "p", "answer": {typed}, "id": {typed}}}'))
    assert (task.answer, task.id) == (typed, typed)


def test_one_task_with_messages_is_not_taken_for_a_list_of_tasks(save):
    (task,) = from_file(save("t.json", '{"messages": [{"role": "user", "content": "hi"}]}'))
    assert task.messages == [Message("user", "hi")]


@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "b', "not valid JSON"),
        ('{"prompt": "b", "answer": 007}', "not valid JSON"),
        ('"b"', "a task must be a JSON object"),
        ('{"prompt": "b", "prompt": "c"}', "duplicate key 'prompt'"),
        ('{"prompt": "b", "Prompt": "c"}', "more than one column could be the prompt"),
        ('{"promt": "b"}', "no prompt column; found 'promt'"),
        ('{"prompt": null}', "the prompt is empty"),
        ('{"prompt": [{"role": "user", "content": " "}]}', "the prompt is empty"),
        ('{"prompt": {"a": 1}}', "the prompt ('prompt') must be text or a list of messages"),
        ('{"prompt": [{"role": "me", "content": "x"}]}', "a message's role is 'me'"),
        ('{"messages": [{"role": "assistant", "content": "4"}]}', "the prompt ends with an assis"),
        ('{"prompt": "b", "answer": NaN}', "'answer' is NaN"),
        ('{"prompt": "b", "id": [1]}', "the id must be text or a number"),
        ('{"prompt": "b", "id": 0}', "duplicate id '0', first used at line 1"),
        ('{"responses_create_params": {}}', "responses_create_params needs an 'input'"),
        pytest.param('{"n": ' + "9" * 5000 + "}", "a number has too many digits", id="digits"),
        pytest.param('{"x": ' + "[" * 100 + "]" * 100 + "}", "the row is nested", id="deep"),
        pytest.param('{"x": ' + "[" * 200_000, "the row is nested", id="very deep"),
    ],
)
def test_a_bad_line_is_named(save, refusal, name, line, cause):
    path = save(name, '{"prompt": "a"}\n\n' + line + "\n")
    assert refusal(path).startswith(f"{name}, line 3: {cause}")


def test_nesting_up_to_the_limit_is_read(save):
    path = save("t.jsonl", '{"prompt": "a", "y": [], "x": ' + "[" * 99 + "]" * 99 + "}")
    assert from_file(path).scan().count == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3: not valid JSON: expected ','"),
        ('[\n{"prompt": "a"},\n]', "line 3: not valid JSON"),
        ('[{"prompt": "a"}]\nmore', "line 2: not valid JSON"),
        ('[{"prompt": "a"}, {"prompt": ""}]', "line 1 (item 2): the prompt is empty"),
        ('{"train": [{"input": "a"}], "test": [{"input": "b"}]}', "line 1: more than one list"),
        ('{"rows": [{"input": "a"}],\n"rows": []}', "line 2: duplicate key 'rows'"),
        ('{"prompt": "a", "rows": [{"input": "b"}]}', "line 1: this object could be one task"),
    ],
)
def test_a_bad_document_is_named(save, refusal, content, message):
    assert refusal(save("t.json", content)).startswith(f"t.json, {message}")


def test_a_nemo_gym_row_keeps_all_its_fields(save):
    request = {"input": "Add 1 and 2", "tools": [{"type": "function", "name": "add"}]}
    row = {"id": 7, "responses_create_params": request, "question": "q", "expected_answer": 3}
    assert list(from_file(save("t.jsonl", json.dumps(row)))) == [Task("Add 1 and 2", "3", "7", row)]


def test_a_nemo_gym_conversation(save):
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Add"}]},
        {"role": "assistant", "content": "On it"},
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "3"},
    ]
    row = {"responses_create_params": {"instructions": "Be brief", "input": items}}
    (task,) = from_file(save("t.jsonl", json.dumps(row)))
    assert task.messages == [
        Message("system", "Be brief"),
        Message("user", "Add"),
        Message("assistant", "On it", (ToolCall("c", "add", "{}"),)),
        Message("tool", "3", tool_call_id="c"),
    ]
