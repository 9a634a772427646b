import asyncio
import sqlite3
from contextlib import asynccontextmanager, suppress

import aiohttp
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from stored_runs import run_one

import pentagym as pg
from pentagym.harness.mcp.server import offer
from pentagym.harness.tools import ToolSet


class Ledger:
    """SQLite refuses any thread but the one that opened it."""

    def __init__(self, task):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table entries (amount)")
        self.closed = False

    def total(self):
        return self.db.execute("select total(amount) from entries").fetchone()[0]

    def close(self):
        self.closed = True

    @pg.tool
    def enter(self, amount: int) -> float:
        """Add an entry."""
        self.db.execute("insert into entries values (?)", [amount])
        return self.total()


def bearer(offered):
    return {"Authorization": f"Bearer {offered.token}"}


@asynccontextmanager
async def connect(offered, mode="auto", **options):
    async with (
        httpx2.AsyncClient(headers=bearer(offered), trust_env=False, **options) as http,
        Client(streamable_http_client(offered.url, http_client=http), mode=mode) as client,
    ):
        yield client


def agent(tools, act, **options):
    async def harness(episode):
        await episode.chat("Go")
        async with offer(episode, ToolSet(tools), **options) as offered:
            await act(offered)

    return harness


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_reward_sees_what_an_outside_agent_did(mode):
    seen, states = [], []

    async def act(offered):
        async with connect(offered, mode) as client:
            seen.extend((t.name, t.description) for t in (await client.list_tools()).tools)
            await asyncio.gather(*(client.call_tool("enter", {"amount": n}) for n in (3, 4)))
            for name, arguments in [("enter", {"amount": "x"}), ("close", {}), ("total", {})]:
                result = await client.call_tool(name, arguments)
                seen.append((result.is_error, result.content[0].text[:26]))

    def reward(rollout):
        states.append(rollout.state)
        return 0 if rollout.state.closed else rollout.state.total()

    harness = agent([Ledger], act)
    assert [run_one(["ok"], harness, reward).reward for _ in range(2)] == [7, 7]
    assert [state.closed for state in states] == [True, True]
    assert seen[:4] == [
        ("enter", "Add an entry."),
        (True, "Error: wrong arguments for"),
        (True, "Error: unknown tool 'close"),
        (True, "Error: unknown tool 'total"),
    ]


def test_it_serves_on_a_unix_socket(tmp_path):
    path = tmp_path / "mcp"

    async def act(offered):
        async with connect(offered, transport=httpx2.AsyncHTTPTransport(uds=str(path))) as client:
            await client.call_tool("enter", {"amount": 5})

    harness = agent([Ledger], act, unix_socket=path)
    assert run_one(["ok"], harness, lambda rollout: rollout.state.total()).reward == 5
    assert not path.exists()


def test_only_this_rollouts_token_works_and_only_while_it_runs():
    offers, statuses = [], []
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}

    async def status(url, headers):
        async with aiohttp.request("POST", url, json=ping, headers=headers) as response:
            return response.status

    async def harness(episode):
        await episode.chat("Go")
        tools = ToolSet(())
        async with offer(episode, tools) as mine, offer(episode, tools) as other:
            offers.append(mine)
            extras = [{}, {"Host": "site.test"}, {"Origin": "http://site.test"}, {"Origin": "null"}]
            for headers in [{}, bearer(other), *(bearer(mine) | extra for extra in extras)]:
                statuses.append(await status(mine.url, headers))
        with pytest.raises(aiohttp.ClientConnectorError):
            await status(mine.url, bearer(mine))

    assert run_one(["ok"], harness).reward == 1
    assert statuses == [401, 401, 200, 421, 403, 403]
    assert offers[0].token not in repr(offers[0])


async def outage():
    raise pg.Failure("The database is down.")


async def hang():
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("name", "cause"), [("outage", "The database is down."), ("hang", "(--tool-timeout)")]
)
def test_a_failure_stops_the_agent_and_fails_the_rollout_even_if_caught(name, cause):
    async def act(offered):
        async with connect(offered) as client:
            await client.call_tool(name)
        await asyncio.sleep(60)

    async def forgiving(episode):
        with suppress(Exception):
            await agent([outage, hang], act)(episode)

    rollout = run_one(["ok"], forgiving, tool_timeout=0.2, rollout_timeout=30)
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert cause in rollout.error


def test_a_call_that_the_agent_walked_away_from_ends_before_the_reward():
    started, done = asyncio.Event(), []

    async def slow():
        started.set()
        await asyncio.sleep(0.5)
        done.append(1)

    async def act(offered):
        async with connect(offered) as client:
            calling = asyncio.create_task(client.call_tool("slow"))
            await started.wait()
            calling.cancel()

    assert run_one(["ok"], agent([slow], act), lambda rollout: len(done)).reward == 1
