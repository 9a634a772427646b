import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

ENV = '''
import pentagym as pg

class Counter:
    def __init__(self, task):
        self.task, self.value = task, 0

    def close(self):
        print("closed", self.task.id, self.value, flush=True)

    @pg.tool
    def increase(self, by: int) -> int:
        """Raise the counter."""
        print("a tool that prints")
        self.value += by
        return self.value

def reward(rollout):
    if rollout.reply == "crash":
        raise ValueError(f"expected {rollout.task.answer}")
    value = rollout.state.value + len(rollout.tool_calls) / 10
    return pg.Score(value, reasons={"expected": rollout.task.answer})

tasks = [{"id": name, "prompt": f"Do {name}.", "answer": "hidden"} for name in "ab"]
env = pg.Environment(tasks, harness=pg.ToolLoop([Counter], max_turns=3), reward=reward)
'''
TOKEN = "a-token-for-tests-5512"
COMMAND = ["-m", "pentagym", "serve", "env.py", "--protocol=mcp"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "env.py").write_text(ENV)
    return tmp_path


@contextmanager
def serving(folder, *words):
    command = [sys.executable, *COMMAND, "--port=0", "--key-env=TOKEN", *words]
    variables = os.environ | {"TOKEN": TOKEN}
    with subprocess.Popen(
        command, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            process.url = process.stderr.readline().split()[-1]
            assert process.url.startswith("http://127.0.0.1:")
            assert process.stderr.readline().startswith("Next: ")
            yield process
        finally:
            process.terminate()
            process.output = process.stderr.read()
    assert process.returncode == 0


@asynccontextmanager
async def connect(url, mode="auto", **options):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http, **options), mode=mode) as client,
    ):
        yield client


async def say(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert "hidden" not in result.model_dump_json()
    return "|".join(block.text for block in result.content)


def test_each_session_has_its_own_task_state_and_reward(folder):
    async def play(url):
        async with connect(url) as a, connect(url, "legacy") as b, connect(url) as c:
            names = [tool.name for tool in (await a.list_tools()).tools]
            assert names == ["pentagym_task", "increase", "pentagym_reply"]
            assert [await say(x, "pentagym_task") for x in (a, b, c)] == ["Do a.", "Do b.", "Do a."]
            assert [await say(x, "increase", by=2) for x in (a, b, a)] == ["2", "2", "4"]
            assert (await say(a, "close")).startswith("Error: unknown tool 'close'")
            assert (await say(a, "pentagym_reply", text=4)).startswith("Error: ")
            result = await a.call_tool("pentagym_reply", {"text": "Done."})
            assert result.structured_content == {"status": "finished", "reward": 4.2}
            assert (await say(a, "pentagym_reply", text="Again")).startswith("Error: this task is")

            both = await asyncio.gather(say(b, "increase", by=1), say(b, "increase", by=1))
            assert sorted(both) == ["3", "4|The task is over (out_of_turns). Reward: 4.3"]

            result = await c.call_tool("pentagym_reply", {"text": "crash"})
            assert result.structured_content == {"status": "reward_failed", "reward": 0}
            assert not result.is_error and "hidden" not in result.model_dump_json()
        async with connect(url, terminate_on_close=False) as unfinished:
            await say(unfinished, "increase", by=9)
        async with connect(url, "2026-07-28") as sessionless:
            with pytest.raises(MCPError, match="needs sessions"):
                await sessionless.list_tools()

    with serving(folder) as server:
        asyncio.run(play(server.url))
        with httpx2.Client(trust_env=False) as http:
            token = {"Authorization": f"Bearer {TOKEN}"}
            tries = [{}, token | {"Host": "site.test"}, token | {"Origin": "http://site.test"}]
            tries += [token, token | {"Mcp-Session-Id": "made-up"}]
            statuses = [http.post(server.url, content="{", headers=h).status_code for h in tries]
    assert statuses == [401, 421, 403, 400, 404]
    assert "Task a: finished, reward 4.2" in server.output
    assert "Task a: reward_failed, ValueError: expected hidden" in server.output
    assert server.output.endswith("closed b 9\n")


def test_a_silent_session_expires_and_its_state_is_closed(folder):
    async def play(server):
        async with connect(server.url) as client:
            assert await say(client, "pentagym_task") == "Do b."
            assert await asyncio.to_thread(server.stderr.readline) == "closed b 0\n"
            with pytest.raises(MCPError, match="session has ended"):
                await say(client, "increase", by=1)

    with serving(folder, "--idle-timeout=2", "--task-id=b") as server:
        asyncio.run(play(server))
    assert "Task" not in server.output


def test_json_gives_the_address_once_it_listens(folder):
    command = [sys.executable, *COMMAND, "--protocol=openenv", "--port=0", "--json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert httpx2.get(f"{url}/health", trust_env=False).status_code == 200
        finally:
            process.terminate()
        assert process.stdout.read() == b""


def test_stdio_carries_only_the_protocol(folder):
    async def play():
        words = [*COMMAND, "--stdio"]
        server = StdioServerParameters(command=sys.executable, args=words, cwd=folder)
        async with Client(server, message_handler=note) as client:
            calls = [
                ("pentagym_task", {}),
                ("increase", {"by": 3}),
                ("pentagym_reply", {"text": ""}),
            ]
            return [await say(client, name, **arguments) for name, arguments in calls]

    async def note(message):
        stray.append(message)

    stray = []
    assert asyncio.run(play()) == ["Do a.", "3", "The task is over (finished). Reward: 3.1"]
    assert stray == []


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        # The port is invalid too, so that nothing could listen there if this check were lost.
        (["--host=0.0.0.0", "--port=-1"], "needs a token"),
        (["--key-env=NO_SUCH_VARIABLE"], "that one is not set"),
        (["--key-env=SHORT"], "16 or more"),
        (["--stdio", "--json"], "does not go with"),
        (["--task-id=z"], "has the id 'z'"),
    ],
)
def test_bad_input_gets_one_line(words, problem, folder):
    command = [sys.executable, *COMMAND, *words]
    variables = os.environ | {"SHORT": "guessable"}
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert problem in done.stderr
