import asyncio
import json
import queue
import random
from contextlib import asynccontextmanager

import aiohttp
import pytest
from openenv_servers import in_thread, ours

import pentagym as pg
from pentagym.bridges.serving import sessions
from pentagym.core import secrets

TOKEN = "a-token-for-tests-2290"
KEY = "a-key-that-a-tool-holds-4471"
closed = queue.Queue()


class Counter:
    def __init__(self, task):
        self.task, self.value = task, 0

    def close(self):
        closed.put((self.task.id, self.value))

    @pg.tool
    def increase(self, by: int) -> int:
        """Raise the counter."""
        self.value += by
        return self.value

    @pg.tool
    async def wait(self, seconds: float) -> str:
        """Take a while."""
        await asyncio.sleep(seconds)
        return f"Waited with {KEY}"


def reward(rollout):
    if rollout.reply == "crash":
        raise ValueError(f"expected {rollout.task.answer}")
    if rollout.reply == "outage":
        raise pg.Failure(f"no judge for {rollout.task.answer}")
    value = rollout.state.value + len(rollout.tool_calls) / 10
    return pg.Score(value, reasons={"expected": rollout.task.answer})


TASKS = [{"id": n, "prompt": f"Do {n}.", "answer": "hidden", "note": "hidden"} for n in "abc"]
ENV = pg.Environment(
    TASKS, harness=pg.ToolLoop([Counter], system="Count.", max_turns=3), reward=reward
)


@pytest.fixture(autouse=True)
def nothing_closed_yet():
    closed.queue.clear()


class Client:
    def __init__(self, socket):
        self.socket = socket

    async def send(self, kind, data=None):
        await self.socket.send_json({"type": kind} | ({} if data is None else {"data": data}))
        return await self.receive()

    async def receive(self):
        text = await self.socket.receive_str(timeout=30)
        assert "hidden" not in text
        return json.loads(text)["data"]

    async def reset(self, **arguments):
        return (await self.send("reset", arguments))["observation"]["messages"][-1]["content"]

    async def call(self, name, **arguments):
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        return await self.send("step", action)


@asynccontextmanager
async def serving(**options):
    async with ours(ENV, **options) as url, aiohttp.ClientSession(url) as http:

        async def connect(path="/ws", **more):
            return Client(await http.ws_connect(path, **more))

        yield http, connect


def text_of(step):
    return step["observation"]["result"]["data"]


def test_concurrent_episodes_have_their_own_task_state_and_reward():
    async def play():
        async with serving() as (_, connect):
            a, b = await connect(), await connect()
            listed = (await a.send("step", {"type": "list_tools"}))["observation"]["tools"]
            assert [tool["name"] for tool in listed] == ["increase", "wait", "pentagym_reply"]
            assert "reset first" in (await a.call("increase", by=1))["message"]
            assert [await a.reset(episode_id="e1"), await b.reset()] == ["Do a.", "Do b."]
            steps = [await client.call("increase", by=2) for client in (a, b, a)]
            assert [(text_of(s), s["reward"], s["done"]) for s in steps] == [
                (text, None, False) for text in "224"
            ]
            assert await a.send("state") == {"episode_id": "e1", "step_count": 2, "task_id": "a"}
            last = await a.call("pentagym_reply", text="Done.")
            assert (last["reward"], last["done"]) == (4.2, True)
            assert "is over" in (await a.call("pentagym_reply", text="Again."))["message"]

            failed = await b.call("pentagym_reply", text="outage")
            assert failed["code"] == "EXECUTION_ERROR" and "reward" not in failed
            chosen = [{"task_id": "c"}, {"index": 1, "split": "train", "seed": 0}, {"seed": 302}]
            assert [await b.reset(**choice) for choice in chosen] == ["Do c.", "Do b.", "Do c."]
            assert text_of(await b.call("increase", by=1)) == "1"
            crashed = await b.call("pentagym_reply", text="crash")
            assert (crashed["reward"], crashed["done"]) == (0, True)

    asyncio.run(play())


MALFORMED = [
    ("launch", {}, "type must be"),
    ("reset", [], "data must be"),
    ("reset", {"indx": 1}, "indx is not a field"),
    ("reset", {"index": "1"}, "index must be"),
    ("reset", {"index": -1}, "index must be from 0 to 2"),
    ("reset", {"task_id": "z"}, "task_id is not"),
    ("reset", {"split": "test"}, "split must be train"),
    ("step", None, "data is missing"),
    ("step", {}, "tool_name is missing"),
    ("step", {"tool_name": "increase", "arguments": "{}"}, "arguments must be"),
    ("step", {"tool_name": "pentagym_reply", "arguments": {"text": 4}}, "text must be"),
    ("mcp", {"method": "tools/call"}, "name is missing"),
]


def test_a_malformed_message_names_the_field_and_costs_nothing():
    async def play():
        async with serving() as (_, connect):
            client = await connect()
            await client.reset()
            await client.call("increase", by=5)
            for kind, data, problem in MALFORMED:
                assert problem in json.dumps(await client.send(kind, data))
            for frame in ("{", "[]", "[" * 100_000):
                await client.socket.send_str(frame)
                assert (await client.receive())["code"] == "INVALID_JSON"
            assert (await client.call("pentagym_reply", text=""))["reward"] == 5.1

    asyncio.run(play())


def test_failed_calls_and_malformed_messages_have_openenvs_fields():
    async def play():
        async with serving() as (_, connect):
            client, kinds = await connect(), []
            for name, by in [("increase", 1), ("increase", "x"), ("decrease", 1)]:
                await client.reset()
                error = (await client.call(name, by=by))["observation"]["error"]
                kinds.append(error and error["error_type"])
            assert kinds == [None, "invalid_args", "tool_not_found"]
            problem = {"loc": ["tool_name"], "msg": "is missing"}
            assert (await client.send("step", {}))["errors"] == [problem]
            action = '{"tool_name": "increase", "arguments": {"by": %s}}' % ("[" * 999 + "]" * 999)
            await client.socket.send_str(f'{{"type": "step", "data": {action}}}')
            assert "nested too deeply" in (await client.receive())["message"]

    asyncio.run(play())


def test_two_resets_at_once_leave_no_episode_open():
    async def play():
        served = sessions.Sessions(ENV, ENV.tasks, pg.Limits(), 60, print)
        session = served.open()
        await session.attempt()
        await asyncio.gather(session.restart(None), session.restart(None))
        await served.close()
        assert sorted(task for task, _ in closed.queue) == ["a", "b", "c"]

    asyncio.run(play())


def test_every_random_message_is_answered():
    chance = random.Random(0)
    words = [
        "type",
        "tool_name",
        "arguments",
        "text",
        "index",
        "seed",
        "task_id",
        "method",
        "params",
        "name",
        "id",
    ]
    leaves = [None, True, -1, 2**70, 0.5, "\ud800", [], "increase", "pentagym_reply", "tools/call"]

    def value(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(leaves)
        return {name: value(depth - 1) for name in chance.sample(words, chance.randint(0, 2))}

    async def play():
        async with serving() as (_, connect):
            client = await connect()
            for _ in range(400):
                kind = chance.choice(["reset", "step", "state", "mcp", value(1)])
                assert isinstance(await client.send(kind, value(2)), dict)

    asyncio.run(play())


def test_the_http_pages_list_tasks_without_their_contents():
    async def play():
        async with serving() as (http, _):

            async def post(path, **body):
                response = await http.post(f"/pentagym/{path}", json=body)
                return response.status, await response.json()

            assert await post("num_tasks", split="train") == (200, {"num_tasks": 3})
            assert await post("task", split="train", index=2) == (200, {"task": {"task_id": "c"}})
            _, listed = await post("task_range", split="train", start=1)
            assert listed["tasks"] == [{"task_id": "b"}, {"task_id": "c"}]
            assert await post("task", split="train") == (422, {"detail": "index is missing"})
            assert await post("tasks") == (422, {"detail": "split is missing"})
            paths = (await (await http.get("/openapi.json")).json())["paths"]
            for path, methods in paths.items():
                response = await http.request(*methods, path, json={"split": "train", "index": 0})
                assert response.status == 200 and "hidden" not in await response.text()
            assert [(await http.get(path)).status for path in ("/ws", "/mcp")] == [400, 405]

    asyncio.run(play())


def test_a_session_made_over_json_rpc_is_shared_with_its_socket():
    async def play():
        async with serving() as (http, connect):

            async def rpc(method, **params):
                body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
                return await (await http.post("/mcp", json=body)).json()

            assert len((await rpc("tools/list"))["result"]["tools"]) == 3
            session = (await rpc("openenv/session/create"))["result"]
            client = await connect(f"/ws?session_id={session['session_id']}")
            assert await client.reset() == "Do a."
            called = await rpc("tools/call", name="increase", arguments={"by": 3}, **session)
            assert called["result"]["data"] == "3"
            assert (await client.call("pentagym_reply", text=""))["reward"] == 3.1
            await rpc("openenv/session/close", **session)
            assert (await client.receive())["code"] == "SESSION_ERROR"
            assert "session_id" in (await rpc("tools/list", **session))["error"]["message"]

    asyncio.run(play())


@pytest.mark.parametrize("how", ["silence", "hanging up", "hanging up in a step", "a reset"])
def test_an_abandoned_episode_is_closed_and_not_scored(how):
    async def play():
        options = {"idle_timeout": 1 if how == "silence" else 60, "on_end": ended.append}
        async with serving(**options) as (_, connect):
            client = await connect()
            await client.reset()
            await client.call("increase", by=7)
            if how == "silence":
                assert (await client.receive())["code"] == "SESSION_ERROR"
            elif how == "a reset":
                await client.reset()
            else:
                if how == "hanging up in a step":
                    action = {"tool_name": "wait", "arguments": {"seconds": 600}}
                    await client.socket.send_json({"type": "step", "data": action})
                    await asyncio.sleep(0.05)
                await client.socket.close()
            assert await asyncio.to_thread(closed.get, timeout=30) == ("a", 7)

    ended = []
    asyncio.run(play())
    assert ended == []


def test_pings_are_answered_during_a_step_and_keys_are_hidden():
    async def play():
        async with serving() as (_, connect):
            client = await connect(autoping=False)
            await client.reset()
            assert text_of(await client.call("wait", seconds=0)) == "Waited with [redacted]"
            action = {"tool_name": "wait", "arguments": {"seconds": 600}}
            await client.socket.send_json({"type": "step", "data": action})
            await client.socket.ping()
            assert (await client.socket.receive(timeout=30)).type is aiohttp.WSMsgType.PONG

    secrets.remember(KEY)
    asyncio.run(play())


def test_a_full_server_says_so_as_openenv_does(monkeypatch):
    async def play():
        async with serving() as (_, connect):
            first = await connect()
            await first.reset()
            assert (await (await connect()).receive())["code"] == "CAPACITY_REACHED"

    monkeypatch.setattr(sessions, "MAX_SESSIONS", 1)
    asyncio.run(play())


def test_the_socket_needs_the_token_and_refuses_web_pages():
    async def play():
        async with serving(token=TOKEN) as (_, connect):
            token = {"Authorization": f"Bearer {TOKEN}"}
            for status, headers in [(401, {}), (403, token | {"Origin": "http://site.test"})]:
                with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
                    await connect(headers=headers)
                assert refused.value.status == status

    asyncio.run(play())


def test_a_served_environment_gives_our_own_client_the_same_rollouts(tmp_path, monkeypatch):
    def script(messages):
        if messages[1].content == "Do c.":
            return "crash"
        again = messages[1].content == "Do b." or len(messages) == 2
        return {"name": "increase", "arguments": {"by": 2}} if again else "Done."

    def play(env, name):
        pg.evaluate(env, pg.ScriptedModel(script), out=tmp_path / name)
        rollouts = sorted(pg.read_rollouts(tmp_path / name), key=lambda r: r.task.id)
        assert [r.crashed for r in rollouts] == [False, False, True]
        return [(r.reward, r.turns[0].tools, [m.content for m in r.messages]) for r in rollouts]

    monkeypatch.setenv("SERVER_TOKEN", TOKEN)
    with in_thread(ours(ENV, TOKEN)) as url:
        with pytest.raises(pg.InputError, match="key_env=NAME"):
            pg.load_environment(f"openenv:{url}")
        remote = play(pg.load_environment(f"openenv:{url}", key_env="SERVER_TOKEN"), "remote")
    assert remote == play(ENV, "direct")
    assert [reward for reward, *_ in remote] == [2.1, 6.3, None]
    assert not any(TOKEN in file.read_text() for file in (tmp_path / "remote").glob("*.json*"))
