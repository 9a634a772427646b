"""What is retried, what fails one call, and what stops the run."""

import asyncio
import email.utils
import random
import socket
import time

import pytest
from aiohttp import web
from models.endpoint_server import (
    CANARY,
    ask,
    ask_many,
    drop,
    error,
    hang,
    hurry,
    lose_patience,
    ok,
    one_call,
    run,
    serving,
)

from pentagym.core.errors import ModelFailure, RunError
from pentagym.models.endpoint import connection, errors, health, transport
from pentagym.models.endpoint.address import Address
from pentagym.models.protocols import Completion
from pentagym.system.clock import TimeLimit

PASSING = {
    "408": lambda _: error(408),
    "429": lambda _: error(429),
    "500": lambda _: error(500),
    "503": lambda _: web.Response(status=503),
    "drop": drop,
    "html": lambda _: web.Response(text="<html>bad gateway</html>"),
    "no choices": lambda _: web.json_response({"choices": []}),
    "error object": lambda _: error(200),
    "finish error": lambda _: ok("half", "error"),
}


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    hurry(monkeypatch)


def all_are(kind, results, text=""):
    return all(isinstance(result, kind) and text in str(result) for result in results)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried(fault):
    server, result = one_call(lambda call: PASSING[fault](call) if call.attempt < 3 else ok())
    assert result.reply.content == "fine" and server.attempts() == 3


def test_calls_share_a_connection_past_early_hints_and_compression():
    def reply(call):
        call.request.transport.write(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        (response := ok(call.prompt[:5])).enable_compression()
        return response

    async def main():
        async with serving(reply) as (server, endpoint):
            said = [await endpoint.complete(ask(text)) for text in ("a", "é" * 400_000, "c")]
            peers = {call.request.protocol for call in server.calls}
            return [each.reply.content for each in said], len(server.calls), len(peers)

    assert run(main()) == (["a", "ééééé", "c"], 3, 1)


def test_every_call_survives_a_flaky_server():
    draw = random.Random(0)

    def reply(call):
        return draw.choice([*PASSING.values()])(call) if draw.random() < 0.1 else ok(call.prompt)

    async def main():
        async with serving(reply) as (_, endpoint):
            prompts = [str(n) for n in range(100)]
            assert [r.reply.content for r in await ask_many(endpoint, prompts)] == prompts

    run(main())


def test_a_call_that_always_times_out_fails_alone():
    server, result = one_call(lambda c: ok() if c.prompt == CANARY else hang(c), timeout=0.1)
    assert isinstance(result, ModelFailure) and "time limit of 0.1 s" in str(result)
    assert server.attempts() <= 3


def test_an_endless_response_is_cut_off(monkeypatch):
    monkeypatch.setattr(connection, "MAX_RESPONSE_BYTES", 10_000)

    async def endless(call):
        response = web.StreamResponse()
        await response.prepare(call.request)
        while True:
            await response.write(b" " * 4000)
            await asyncio.sleep(0)

    _, result = one_call(lambda call: ok() if call.prompt == CANARY else endless(call))
    assert isinstance(result, ModelFailure) and "larger than 10,000 bytes" in str(result)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("2.5", 2.5),
        ("86400", 60),
        ("-1", 0),
        ("nan", 0),
        ("soon", 0),
        (email.utils.formatdate(1_000_007, usegmt=True), 7),
        (email.utils.formatdate(5, usegmt=True), 0),
    ],
)
def test_retry_after_is_read_and_bounded(monkeypatch, header, seconds):
    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    fault = errors.from_status(Address("http://localhost", ""), 429, {"Retry-After": header}, b"")
    assert fault.retry_after == seconds


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_waited_for_outside_time_limits(status):
    async def main():
        async with serving(lambda _: error(status, "", {"Retry-After": "60"})) as (server, model):

            async def limited():
                async with TimeLimit(0.3):
                    await model.complete(ask())

            call = asyncio.create_task(limited())
            done, _ = await asyncio.wait([call], timeout=0.5)
            assert not done and len(server.calls) == 1
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

    run(main())


def test_sustained_429s_lower_concurrency():
    in_flight = 0

    async def two_at_a_time(call):
        nonlocal in_flight
        if in_flight >= 2:
            return error(429)
        in_flight += 1
        await asyncio.sleep(0.01)
        in_flight -= 1
        return ok()

    async def main():
        async with serving(two_at_a_time) as (server, endpoint):
            assert all_are(Completion, await ask_many(endpoint, map(str, range(60))))
            assert len(server.calls) < 60 * 6

    run(main())


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (lambda _: error(401, "bad key"), "HTTP 401: bad key"),
        (lambda _: error(403), "HTTP 403"),
        (lambda _: web.Response(status=404), "check the model name and the base URL"),
        (lambda _: error(400, "The model `small` does not exist."), "check the model name"),
        (lambda _: error(400, "Invalid model name passed in model=small"), "check the model name"),
        (lambda _: error(429, code="insufficient_quota"), "out of quota"),
        (lambda _: error(402), "out of quota"),
    ],
)
def test_a_wrong_key_or_name_stops_every_caller_with_no_retry(reply, text):
    async def main():
        async with serving(reply) as (server, endpoint):
            assert all_are(RunError, await ask_many(endpoint, "abc"), text)
            assert all_are(RunError, await ask_many(endpoint, "d"), text)
            assert max(map(server.attempts, "abc")) == 1 and not server.attempts("d")

    run(main())


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (PASSING["500"], "HTTP 500: broken"),
        (PASSING["503"], "HTTP 503"),
        (PASSING["html"], "not JSON"),
        (drop, "connection broke"),
        (hang, "no answer"),
        (lambda _: error(401), "HTTP 401"),
        (lambda _: error(429, headers={"Retry-After": "0.05"}), "turned away every call"),
        (None, "cannot connect (Connection refused)"),
    ],
)
def test_an_endpoint_that_dies_stops_every_caller(monkeypatch, fault, text):
    async def main():
        async with serving(lambda _: ok()) as (server, endpoint):
            await endpoint.complete(ask())
            lose_patience(monkeypatch)
            server.reply = fault
            if fault is hang:
                server.ping = hang
            if fault is None:
                await server.stop()
            assert all_are(RunError, await ask_many(endpoint, "abc"), text)

    run(main())


def test_a_tls_error_stops_the_run(monkeypatch):
    lose_patience(monkeypatch)
    _, result = one_call(lambda _: ok(), url=lambda url: url.replace("http", "https"))
    assert all_are(RunError, [result], "cannot connect (TLS")


def test_an_unknown_host_stops_the_run(monkeypatch):
    async def unknown(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    lose_patience(monkeypatch)
    monkeypatch.setattr("aiohttp.resolver.DefaultResolver.resolve", unknown)
    _, result = one_call(lambda _: ok(), url=lambda url: url.replace("127.0.0.1", "localhost"))
    assert all_are(RunError, [result], "Name or service not known")


def test_the_verdict_expires_and_leaves_the_caller_uncancelled(monkeypatch):
    lose_patience(monkeypatch, 0.1)
    monkeypatch.setattr(health, "VERDICT_LASTS", 0)

    async def main():
        async with serving(lambda _: error(500)) as (server, endpoint):
            with pytest.raises(RunError):
                await endpoint.complete(ask())
            assert not asyncio.current_task().cancelling()
            server.reply = lambda _: ok()
            assert (await endpoint.complete(ask())).reply.content == "fine"

    run(main())


@pytest.mark.parametrize("others", [None, 500, 503])
def test_a_slow_model_is_not_dead(monkeypatch, others):
    """Nor when one call fails meanwhile, nor when its queue is too full even for a canary."""
    lose_patience(monkeypatch, 0.3)
    finished = asyncio.Event()

    async def slow(call):
        if call.prompt == "hi":
            await asyncio.sleep(0.7)
            finished.set()
        elif not finished.is_set() and others and (others == 503 or call.prompt != CANARY):
            return error(others)
        await finished.wait()
        return ok()

    async def main():
        async with serving(slow) as (_, endpoint):
            assert all_are(Completion, await ask_many(endpoint, ["hi", "other"]))

    run(main())


def test_a_stalled_event_loop_is_not_held_against_the_server(monkeypatch):
    lose_patience(monkeypatch, 0.3)

    async def stall(call):
        time.sleep(0.4)
        await asyncio.sleep(0.03)
        return ok()

    assert isinstance(one_call(stall)[1], Completion)


def test_an_outage_longer_than_the_retries_is_ridden_out():
    async def main():
        async with serving(lambda _: error(502)) as (server, endpoint):
            calls = asyncio.create_task(ask_many(endpoint, "abc"))
            await until(lambda: server.attempts(CANARY) > 12)
            await server.stop()
            server.reply = lambda _: ok()
            await server.start(server.port)
            assert all_are(Completion, await calls)

    run(main())


@pytest.mark.parametrize("others", [[], ["a", "b"]])
@pytest.mark.parametrize(
    ("status", "message", "attempts"),
    [(500, "broken", 10), (403, "flagged", 1), (400, "bad input: 'model not found'", 1)],
)
def test_poison_fails_only_its_own_calls(others, status, message, attempts):
    def reply(call):
        return error(status, message) if call.prompt.startswith("poison") else ok()

    async def main():
        async with serving(reply) as (server, endpoint):
            results = await ask_many(endpoint, ["poison 1", "poison 2", *others])
            assert all_are(ModelFailure, results[:2], f"HTTP {status}: {message}")
            assert all_are(Completion, results[2:] + await ask_many(endpoint, ["later"]))
            assert server.attempts("poison 1") == attempts

    run(main())


def test_calls_beyond_the_socket_allowance_queue(monkeypatch):
    monkeypatch.setattr(transport, "socket_allowance", lambda: 3)

    async def main():
        async with serving(lambda call: ok(str(id(call.request.protocol)))) as (_, endpoint):
            results = await ask_many(endpoint, map(str, range(30)))
            assert len({result.reply.content for result in results}) == 3

    run(main())


def test_closing_ends_calls_in_flight():
    async def main():
        async with serving(hang) as (server, endpoint):
            calls = asyncio.create_task(ask_many(endpoint, "ab"))
            await until(lambda: len(server.calls) == 2)
            await endpoint.close()
            assert all_are(RunError, await calls, "closed during a call")

    run(main())
