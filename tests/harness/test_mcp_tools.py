import logging
import pickle
import socket
import sys
import threading
from types import SimpleNamespace

import mcp_example
import psutil
import pytest
import uvicorn
from starlette.responses import Response
from stored_runs import call, run_one

import pentagym as pg
from pentagym.harness.mcp import tools
from pentagym.rollout.fingerprint import digest

COMMAND = [sys.executable, "../mcp_example.py"]  # from this file's folder
UNREADABLE = "an image is damaged, or not PNG, JPEG, GIF, WebP, BMP or TIFF"


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def results(rollout):
    return [message.content for message in rollout.messages if message.role == "tool"]


def evaluate(server, script, out, samples=2):
    env = pg.Environment(["Hi"], harness=pg.ToolLoop(server), reward=lambda rollout: 1)
    model, limits = pg.ScriptedModel(script), pg.Limits(max_failures=1)
    pg.evaluate(env, model, out=out, samples=samples, concurrency=1, limits=limits)
    return list(pg.read_rollouts(out))


def survivors(pids):
    found = [psutil.Process(pid) for pid in map(int, pids.split()) if psutil.pid_exists(pid)]
    return [p for p in psutil.wait_procs(found, timeout=0.5)[1] if p.status() != "zombie"]


@pytest.fixture(scope="module")
def running():
    """The SDK's own HTTP app, behind a switch that makes tool calls fail with a given status."""
    app, state = mcp_example.make_server().streamable_http_app(), SimpleNamespace()

    async def front(scope, receive, send):
        method = dict(scope.get("headers", ())).get(b"mcp-method")
        status = state.statuses.get(method) or state.statuses.get("all")
        await (Response(status_code=status) if status else app)(scope, receive, send)

    state.statuses = {}
    server = uvicorn.Server(uvicorn.Config(front, log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        yield state
        server.should_exit = True
        thread.join()


@pytest.fixture
def http(running):
    running.statuses = {}
    return running


@pytest.mark.parametrize("kind", ["stdio", "http", "older http"])
def test_every_kind_of_result_reaches_the_model(kind, http):
    if kind == "older http":
        http.statuses[b"server/discover"] = 404
    server = pg.MCP(COMMAND if kind == "stdio" else http.url)
    calls = [call(name) for name in ("refuse", "object", "media", "data")]
    calls += [call("files_read", n=10**30), call("add", a=1, b=2)]
    bad = ["{", "[1]", '{"a": NaN}', r'{"a": "\ud800"}', '{"a": "\ud800"}', '{"a":' * 999]
    script = [calls, [{"name": "count", "arguments": text} for text in bad], "Done."]
    rollout = run_one(script, pg.ToolLoop([server, add]))
    assert (rollout.reward, rollout.error) == (1, None)
    names = [name.replace(".", "_") for name in mcp_example.NAMES]
    assert [tool.name for tool in rollout.turns[0].tools] == ["add", *names]
    shown = [message.parts[:2] for message in rollout.messages if message.media]
    assert shown == [("Here:", pg.Image.from_base64(mcp_example.GIF))]
    assert results(rollout)[:6] == [
        "Error: No such order.",
        "Error: order must be a number",
        f"Here:\n\n[image: image/png, not shown: {UNREADABLE}]\n[link: file:///a] a\n"
        "[resource: file:///b]\nBee\n"
        f"[resource: file:///c, not shown: {UNREADABLE}]",
        '{"rows":2}',
        f"files.read {{'n': {10**30}}}",
        "3",
    ]
    assert [text[:32] for text in results(rollout)[6:]] == ["Error: wrong arguments for count"] * 6


@pytest.mark.parametrize(("shared", "counts"), [(False, ["1", "1"]), (True, ["1", "2"])])
def test_a_process_lasts_a_rollout_unless_shared_and_leaves_nothing(shared, counts, tmp_path):
    script = [[call("count"), call("pids")], "Done."]
    rollouts = evaluate(pg.MCP(COMMAND, shared=shared), script, tmp_path)
    assert [results(rollout)[0] for rollout in rollouts] == counts
    assert [survivors(results(rollout)[1]) for rollout in rollouts] == [[], []]


def test_a_server_that_dies_fails_the_rollout_and_a_shared_one_starts_again(tmp_path):
    replies = iter([call("die"), call("count"), "Done."])
    dead, after = evaluate(pg.MCP(COMMAND, shared=True), lambda _: next(replies), tmp_path)
    assert (dead.status, dead.reward, dead.crashed) == ("harness_failed", None, True)
    assert "mcp_example.py failed in a call to die" in dead.error
    assert "It last wrote: Out of memory" in dead.error
    assert (results(after), after.reward) == (["1"], 1)


def test_a_slow_tool_fails_the_rollout_and_its_server_is_stopped():
    rollout = run_one([call("pids"), call("hang")], pg.ToolLoop(pg.MCP(COMMAND)), tool_timeout=2)
    assert (rollout.reward, rollout.error) == (
        None,
        "The tool hang took over 2 s (--tool-timeout).",
    )
    assert survivors(results(rollout)[0]) == []


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "not found"),
        ([sys.executable, "-c", "import no_such_module"], "No module named 'no_such_module'"),
    ],
)
def test_a_server_that_will_not_start_fails_the_rollout_with_its_cause(command, cause):
    rollout = run_one(["Done."], pg.ToolLoop(pg.MCP(command)))
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert cause in rollout.error.splitlines()[0]


def test_a_server_that_never_answers_is_given_up_and_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(tools, "START_SECONDS", 0.3)
    server = pg.MCP(["sh", "-c", f"echo $$ > {tmp_path}/pid; sleep 60"])
    rollout = run_one(["Done."], pg.ToolLoop(server), tool_timeout=0.3)
    assert "no answer in 0.3 s" in rollout.error
    assert survivors((tmp_path / "pid").read_text()) == []


@pytest.mark.parametrize(("when", "status"), [("all", 401), (b"tools/call", 503)])
def test_an_http_outage_is_a_failure_and_not_a_tools_error(when, status, http):
    http.statuses[when] = status
    rollout = run_one([call("count"), "Done."], pg.ToolLoop(pg.MCP(http.url)))
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert f"HTTP {status}" in rollout.error


def test_a_port_that_is_not_listening_is_a_failure():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"
        rollout = run_one(["Done."], pg.ToolLoop(pg.MCP(url)))
    assert rollout.reward is None
    assert rollout.error.startswith(f"The MCP server at {url} could not be started or reached")


def test_tools_can_be_chosen_and_a_clash_names_both(http):
    def count():
        return "mine"

    chosen = pg.ToolLoop([pg.MCP(http.url, tools=["data"]), count])
    assert results(run_one([[call("count"), call("refuse")], "Done."], chosen)) == [
        "mine",
        "Error: unknown tool 'refuse'. The tools are: count, data.",
    ]
    with pytest.raises(pg.InputError, match="named count: a function and count of the MCP server"):
        run_one(["Done."], pg.ToolLoop([pg.MCP(http.url), count]))
    with pytest.raises(pg.InputError, match=r"no tool 'cuont'\. It has: count, pids"):
        run_one(["Done."], pg.ToolLoop(pg.MCP(http.url, tools=["cuont"])))


def test_credentials_arrive_but_reach_no_file_or_log(http, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "uvicorn")  # the server's own log
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("OTHER", "not for the server")
    remote = pg.MCP(f"{http.url}?key=query-7261-q", headers={"X-Pass": "header-7261-h"})
    program = pg.MCP(COMMAND, env={"API_TOKEN": "variable-7261-v"})
    script = [[call("echo", name=name) for name in ("X-Pass", "API_TOKEN", "OTHER")], "Done."]
    assert results(evaluate(remote, script, tmp_path / "a", 1)[0]) == ["[redacted]", "None", "None"]
    assert results(evaluate(program, script, tmp_path / "b", 1)[0])[1:] == ["[redacted]", "None"]
    written = "".join(path.read_text() for path in tmp_path.rglob("*.json*"))
    assert "key=[redacted]" in caplog.text
    assert "-7261-" not in written + caplog.text + repr([remote, program])


def test_a_run_resumes_with_a_new_token_but_not_with_other_tools():
    def made(port, token, **options):
        server = pg.MCP(f"http://127.0.0.1:{port}/mcp", headers={"X-Key": token}, **options)
        return digest(pickle.loads(pickle.dumps(pg.ToolLoop(server))))

    assert made(1, "a", shared=True) == made(2, "b", shared=True) != made(1, "a")
    assert made(1, "a") != made(1, "a", tools=["x"])
    assert digest(pg.MCP(["a"])) != digest(pg.MCP(["b"]))


@pytest.mark.parametrize(
    ("server", "options", "problem"),
    [
        ("python server.py", {}, "a command as a list"),
        ([], {}, "a list of strings"),
        (["server"], {"headers": {"A": "b"}}, "headers go with a URL"),
        (["server"], {"env": {"KEY": None}}, "KEY in pg.MCP's env must be text"),
        ("http://localhost/mcp", {"headers": {"A": "b\nc"}}, "line break"),
    ],
)
def test_bad_settings_are_named(server, options, problem):
    with pytest.raises(pg.InputError, match=problem):
        pg.MCP(server, **options)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(pg.InputError, match=r"pip install 'pentagym\[mcp\]'"):
        pg.MCP(["server"])
