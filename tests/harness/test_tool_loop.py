import asyncio
import sqlite3
import sys
import threading
from enum import Enum
from functools import partial
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_runs import call, run_one

import pentagym as pg
from pentagym.harness.tools import Observation, Tool, Toolbox, ToolSource
from pentagym.harness.user import User


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def results(rollout):
    return [message.content for message in rollout.messages if message.role == "tool"]


def test_a_schema_comes_from_the_signature_and_docstring():
    def search(
        query: str,
        json: Annotated[bool, pydantic.Field(description="As JSON?")] = False,
        order: Literal["new", "old"] = "new",
        title: "list[int] | None" = None,
    ):
        """Search the orders.

        Args:
            query: Words to look for.
        """

    spec = Tool(search).spec
    assert (spec.name, spec.description) == ("search", "Search the orders.")
    assert spec.parameters == {
        "type": "object",
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "json": {"type": "boolean", "default": False, "description": "As JSON?"},
            "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
            "title": {
                "anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}],
                "default": None,
            },
        },
    }


def test_arguments_arrive_as_the_types_declared():
    class Size(Enum):
        BIG = "big"

    class Item(pydantic.BaseModel):
        size: Size

    def buy(item: Item, /, count: int = 2) -> dict:
        return {"size": item.size.name, "count": count}

    rollout = run_one([call("buy", item={"size": "big"}), "ok"], pg.ToolLoop([buy]))
    assert results(rollout) == ['{"size":"BIG","count":2}']


def test_what_a_partial_binds_is_hidden_from_the_model():
    loop = pg.ToolLoop([partial(add, b=5)])
    rollout = run_one([[call("add", a=1), call("add", a=1, b=1)], "ok"], loop)
    assert list(rollout.turns[0].tools[0].parameters["properties"]) == ["a"]
    assert results(rollout)[0] == "6" and "Extra inputs" in results(rollout)[1]


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (call("sub", a=1), "unknown tool 'sub'. The tools are: add, fail, leave."),
        ({"name": "", "arguments": "{oops"}, "not valid JSON"),
        ({"name": "add", "arguments": '{"a": 1,'}, "Invalid JSON"),
        ({"name": "add", "arguments": "[1, 2]"}, "should be an object"),
        (call("add", a=1), "b: Field required"),
        (call("add", a=1, b="many"), "b: Input should be a valid integer"),
        (call("fail"), "TimeoutError: its own"),
        (call("leave"), "exit(3)"),
    ],
)
def test_a_bad_call_goes_back_to_the_model(bad, said):
    def fail():
        raise TimeoutError("its own")

    def leave():
        sys.exit(3)

    rollout = run_one([[bad, call("add", a=1, b=2)], "done"], pg.ToolLoop([add, fail, leave]))
    first, second = results(rollout)
    assert first.startswith("Error: ") and said in first
    assert (second, rollout.reply, rollout.status) == ("3", "done", "finished")


@given(st.text() | st.recursive(st.none() | st.integers() | st.text(), st.lists).map(repr))
def test_no_arguments_can_crash_a_tool(arguments):
    assert asyncio.run(Tool(add).run(arguments + "\ud800", None)).startswith("Error")
    assert asyncio.run(Tool(add).run(arguments, None)).startswith("Error")


def test_parallel_calls_all_run_at_once_and_answer_in_order():
    barrier = threading.Barrier(3, timeout=20)

    def meet(name: str) -> str:
        barrier.wait()
        return name

    rollout = run_one([[call("meet", name=n) for n in "abc"], "ok"], pg.ToolLoop([meet]))
    assert results(rollout) == ["a", "b", "c"]
    answered = [message.tool_call_id for message in rollout.messages if message.role == "tool"]
    assert answered == [made.id for made in rollout.tool_calls]


def test_the_last_turns_calls_run_before_turns_run_out():
    rollout = run_one([call("add", a=1, b=n) for n in range(9)], pg.ToolLoop([add], max_turns=2))
    assert (rollout.status, rollout.reward, results(rollout)) == ("out_of_turns", 1, ["1", "2"])


def test_a_tool_class_is_fresh_for_each_rollout_and_read_by_the_reward(tmp_path):
    closed = []

    class Notes:
        def __init__(self, task):
            self.db = sqlite3.connect(":memory:")  # usable only on the thread that made it
            self.db.execute("CREATE TABLE notes AS SELECT ? AS text", [task.prompt])

        @pg.tool
        def note(self, text: str) -> None:
            self.db.execute("INSERT INTO notes VALUES (?)", [text])

        def wipe(self):
            self.db.execute("DELETE FROM notes")

        def close(self):
            self.db.close()
            closed.append(self)

    def reward(rollout):
        notes = [text for (text,) in rollout.state.db.execute("SELECT text FROM notes")]
        return notes == [rollout.task.prompt, "x", "y"]

    script = [[call("note", text="x"), call("wipe"), call("close"), call("note", text="y")], "ok"]
    env = pg.Environment(["a", "b"], harness=pg.ToolLoop([Notes]), reward=reward)
    summary = pg.evaluate(env, pg.ScriptedModel(script), samples=10, out=tmp_path)
    assert (summary.rollouts, summary.mean_reward, len(closed)) == (20, 1, 20)


def test_the_system_prompt_joins_the_tasks_own():
    task = pg.Task([{"role": "system", "content": "Own."}, {"role": "user", "content": "Hi"}])
    rollout = run_one(["ok"], pg.ToolLoop(system="Ours."), task=task)
    assert [message.content for message in rollout.messages] == ["Ours.\n\nOwn.", "Hi", "ok"]


def test_a_tool_can_report_an_outage():
    async def look_up():
        raise pg.Failure("the database is down")

    rollout = run_one([[call("look_up"), call("look_up")], "ok"], pg.ToolLoop([look_up]))
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert rollout.error.startswith("the database is down")


def untyped(*values): ...


def opaque(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        ([add, add], "Two tools are named add"),
        ([lambda: 1], "cannot be a tool"),
        (["add"], "cannot be a tool"),
        ([untyped], "name each parameter"),
        ([opaque], "schema for the tool opaque"),
        ([type("Empty", (), {})], "Mark its methods"),
    ],
)
def test_tools_that_cannot_work_are_refused_at_once(tools, said):
    with pytest.raises(pg.InputError, match=said):
        pg.ToolLoop(tools)


def test_a_validator_that_raises_gives_a_tool_result():
    def look(key: Annotated[str, pydantic.AfterValidator(lambda key: {}[key])]):
        return key

    rollout = run_one([call("look", key="b"), "ok"], pg.ToolLoop([look]))
    assert (rollout.status, results(rollout)) == ("finished", ["Error: KeyError: 'b'"])


@pytest.mark.parametrize("kind", [BaseException, KeyboardInterrupt, GeneratorExit])
def test_whatever_a_tool_raises_in_its_thread_gives_a_tool_result(kind):
    def run():
        raise kind("x")

    rollout = run_one([[call("run"), call("run")], "ok"], pg.ToolLoop([run]))
    assert results(rollout) == [f"Error: RuntimeError: it raised {kind.__name__}: x"] * 2


def test_an_instance_in_place_of_its_class_is_refused():
    class Box:
        @pg.tool
        def look(self):
            return 1

    with pytest.raises(pg.InputError, match="not an instance"):
        pg.ToolLoop(Box())


@pytest.mark.parametrize("make", [pg.ToolLoop, lambda **given: pg.Command(["a"], **given)])
@pytest.mark.parametrize(
    ("name", "value"), [("max_turns", None), ("max_turns", True), ("system", ["Be brief."])]
)
def test_a_bad_setting_is_named_before_any_rollout(make, name, value):
    with pytest.raises(pg.InputError, match=f"{name} must be"):
        make(**{name: value})


def test_a_tool_source_is_opened_for_each_rollout_and_closed_with_the_run():
    events = []

    class Adding(ToolSource):
        async def open(self, episode):
            events.append(episode.task.id)
            return Toolbox([Tool(add)], in_order=False)

        async def close(self):
            events.append("closed")

    rollout = run_one([call("add", a=1, b=2), "ok"], pg.ToolLoop(Adding()))
    assert results(rollout) == ["3"]
    assert events == [rollout.task.id, "closed"]


def test_an_instance_with_open_and_close_is_not_taken_for_a_tool_source():
    class Door:
        @pg.tool
        def open(self): ...

        @pg.tool
        def close(self): ...

    assert list(pg.ToolLoop(Door).tools.toolbox.tools) == ["open", "close"]
    with pytest.raises(pg.InputError, match="not an instance"):
        pg.ToolLoop(Door())


def test_a_user_can_end_the_rollout_with_a_last_message():
    class Leaving(User):
        async def respond(self, episode, messages, *, cut_off):
            return Observation([pg.Message("user", f"{messages[-1].content} Bye.")], done=True)

    rollout = run_one(["Hi."], pg.ToolLoop(user=Leaving(), max_turns=1))
    assert (rollout.status, len(rollout.turns)) == ("finished", 1)
    assert [message.content for message in rollout.tail] == ["Hi. Bye."]
