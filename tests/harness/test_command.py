import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sandbox.guards import is_running, unique_sleep, until
from stored_runs import run_one

import pentagym as pg
from pentagym.models.endpoint.model import Endpoint

PRELUDE = """
import json, os, subprocess, sys, time, urllib.request
def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]
"""
everywhere = pytest.mark.parametrize("sandbox", [False, True])


def program(code, **options):
    python = "python3" if options.get("sandbox") else sys.executable
    return pg.Command([python, "-c", PRELUDE + code], **options)


def echo(messages):
    return messages[-1].content


@everywhere
def test_the_prompt_arrives_whole_on_standard_input(sandbox):
    prompt = "--'é\" $(x)\r\n" * 20_000
    harness = program("print(len(ask(sys.stdin.buffer.read().decode())))", sandbox=sandbox)
    rollout = run_one(echo, harness, lambda rollout: int(rollout.state.stdout), prompt)
    assert (rollout.reply, rollout.reward) == (prompt, len(prompt))


@everywhere
def test_the_prompt_can_be_an_argument_and_stays_text(sandbox):
    python, prompt = "python3" if sandbox else sys.executable, "'é\" $(x) {prompt};\n* \\"
    harness = pg.Command([python, "-c", PRELUDE + "ask(sys.argv[1])", "{prompt}"], sandbox=sandbox)
    assert run_one(echo, harness, task=prompt).reply == prompt
    for unfit in ("a\0b", "x" * 100_001):
        rollout = run_one(echo, harness, task=unfit)
        assert rollout.reward is None and "cannot be an argument" in rollout.error


def test_the_prompt_joined_to_a_flag_is_refused():
    with pytest.raises(pg.InputError, match=r'write "--task", "\{prompt\}"'):
        pg.Command(["agent", "--task={prompt}"])


def test_system_text_goes_first_and_earlier_replies_are_refused():
    harness = program("ask(sys.stdin.read())", system="One")
    messages = [{"role": "system", "content": "Two"}, {"role": "user", "content": "Three"}]
    assert run_one(echo, harness, task={"prompt": messages}).reply == "One\n\nTwo\n\nThree"
    messages.insert(1, {"role": "assistant", "content": "Hello"})
    with pytest.raises(pg.InputError, match="earlier replies"):
        run_one(echo, harness, task={"prompt": messages})


@everywhere
def test_the_users_provider_settings_do_not_reach_it(sandbox, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, "the-users-own")
    monkeypatch.setenv("OWN_SETTING", "kept")
    harness = program("ask(json.dumps(dict(os.environ)))", sandbox=sandbox, env={"MORE": "a\nb"})
    seen = json.loads(run_one(echo, harness).reply)
    assert "the-users-own" not in seen.values()
    assert seen["OPENAI_BASE_URL"] == seen["ANTHROPIC_BASE_URL"] + "/v1"
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"]
    assert (seen["MORE"], seen.get("OWN_SETTING")) == ("a\nb", None if sandbox else "kept")


def test_the_endpoints_key_does_not_reach_it_under_any_name(monkeypatch):
    key = "sk-upstream-5f1c09d2e7b4"
    monkeypatch.setenv("PROVIDER_KEY", key)
    Endpoint("m", "http://127.0.0.1:1/v1", api_key=key)
    harness = program("ask(str('PROVIDER_KEY' in os.environ))")
    assert run_one(echo, harness).reply == "False"


def test_a_sandbox_has_no_network_but_the_gateway():
    code = "import socket; ask(' '.join(name for _, name in socket.if_nameindex()))"
    before = set(Path("/tmp").glob("pentagym-*/gateway"))
    during = []

    def reward(rollout):
        during.extend(set(Path("/tmp").glob("pentagym-*/gateway")) - before)
        return 1

    assert run_one(echo, program(code, sandbox=True), reward).reply == "lo"
    assert not all(path.exists() for path in during)


def test_the_printed_answer_is_the_reply_and_a_later_title_is_not():
    harness = program("answer = ask('42'); ask('A title'); print('The answer:', answer)")
    assert run_one(echo, harness).reply == "42"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("ask('a'); sys.exit('Bad ' + os.environ['OPENAI_API_KEY'])", "status 1: Bad [key]"),
        ("ask('a'); os.kill(os.getpid(), 9)", "status 137"),
        ("print('Usage: agent')", "without calling the model at OPENAI_BASE_URL"),
    ],
)
def test_a_crash_is_a_failure_with_its_last_words(code, said):
    rollout = run_one(echo, program(code))
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert said in rollout.error


@everywhere
def test_a_missing_program_stops_the_run(sandbox):
    with pytest.raises(pg.InputError, match=r"Cannot run no-such-agent.*not found"):
        run_one(echo, pg.Command(["no-such-agent"], sandbox=sandbox))


ENDINGS = {
    "finished": ("", {}, {}),
    "out_of_turns": ("ask('b'); time.sleep(99)", {"max_turns": 1}, {}),
    "timed_out": ("time.sleep(99)", {}, {"rollout_timeout": 1.5}),
}


def detaching(sleep):
    return f"subprocess.Popen({sleep.split()}, start_new_session=True); ask('a'); "


@everywhere
@pytest.mark.parametrize("status", ENDINGS)
def test_no_process_outlives_the_rollout(status, sandbox):
    (sleep, command_line), (code, budget, limits) = unique_sleep(), ENDINGS[status]
    harness = program(detaching(sleep) + code, sandbox=sandbox, **budget)
    assert run_one(echo, harness, **limits).status == status
    assert not is_running(command_line)


def test_no_process_outlives_a_run_that_is_killed(tmp_path):
    sleep, command_line = unique_sleep()
    command = [sys.executable, "-c", PRELUDE + detaching(sleep) + "time.sleep(99)"]
    source = (
        f"import pentagym as pg; env = pg.Environment(['a'], harness=pg.Command({command!r}), "
        "reward=len); pg.evaluate(env, pg.ScriptedModel('b'))"
    )
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path) as parent:
        try:
            asyncio.run(until(lambda: is_running(command_line) or parent.poll() is not None))
            assert parent.poll() is None
        finally:
            parent.kill()
    asyncio.run(until(lambda: not is_running(command_line)))


class Project(pg.Workspace):
    def make_sandbox(self, task):
        return pg.Sandbox(files={"note": "old"})


@pytest.mark.parametrize("sandbox", [True, Project, lambda task: pg.Sandbox(files={"note": "old"})])
def test_a_spent_budget_leaves_the_files_for_the_reward(sandbox):
    async def reward(rollout):
        return await rollout.state.sandbox.get("note") == b"old, new"

    code = "open('note', 'a').write(', new'); ask('a'); ask('b'); time.sleep(99)"
    harness = program(code, sandbox=sandbox, max_turns=1)
    rollout = run_one(echo, harness, reward, {"prompt": "Hi", "files": {"note": "old"}})
    assert (rollout.status, rollout.reward) == ("out_of_turns", 1)


class Counter:
    value = 0

    @pg.tool
    def increase(self, by: int) -> int:
        """Raise the counter."""
        if by < 0:
            raise pg.Failure("The counter is down.")
        self.value += by
        return self.value


INCREASE = """
call = {"name": "increase", "arguments": {"by": int(ask(sys.stdin.read()))}}
body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}).encode()
headers = {
    "Authorization": "Bearer " + os.environ["PENTAGYM_MCP_TOKEN"],
    "Content-Type": "application/json",
    "Accept": "application/json, text/event-stream",
}
urllib.request.urlopen(urllib.request.Request(os.environ["PENTAGYM_MCP_URL"], body, headers))
"""


@everywhere
def test_it_reaches_the_environments_tools_and_the_reward_their_state(sandbox):
    pytest.importorskip("mcp")
    harness = program(INCREASE, tools=Counter, sandbox=sandbox)
    assert run_one(echo, harness, lambda rollout: rollout.state.value, "7").reward == 7
    rollout = run_one(echo, harness, task="-1")
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert rollout.error.startswith("The counter is down.")


def test_unsafe_host_still_reaches_the_gateway(monkeypatch):
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")
    assert run_one(echo, program("ask('a')", sandbox=True)).reply == "a"


def test_a_resumed_run_notices_a_changed_command_or_script_but_not_a_move(tmp_path):
    def run(folder, options=""):
        harness = f"pg.Command([{sys.executable!r}, 'agent.py'{options})"
        source = f"env = pg.Environment(['a'], harness={harness}, reward=pg.reward.exact_match)"
        (folder / "env.py").write_text(f"import pentagym as pg\n{source}\n")
        tasks = [{"prompt": "a", "answer": "a"}]
        model = pg.ScriptedModel(echo)
        return pg.evaluate(folder / "env.py", model, tasks=tasks, out=tmp_path / "run").mean_reward

    (first := tmp_path / "first").mkdir()
    (first / "agent.py").write_text(PRELUDE + "ask(input())")
    assert run(first, "]") == 1
    moved = shutil.copytree(first, tmp_path / "moved")
    assert run(moved, "]") == 1
    for options in (", '--fast']", "], max_turns=7", "], env={'MODE': 'x'}"):
        with pytest.raises(pg.InputError, match="harness"):
            run(moved, options)
    (first / "agent.py").write_text(PRELUDE + "ask(input() + '!')")
    with pytest.raises(pg.InputError, match="harness"):
        run(first, "]")


@pytest.mark.parametrize(
    ("command", "options", "said"),
    [
        ("python agent.py", {}, "list of words"),
        ([], {}, "list of words"),
        (["a", 1], {}, "list of words"),
        (["a"], {"sandbox": pg.Sandbox()}, "new Sandbox for each"),
        (["a"], {"env": {"OPENAI_API_KEY": "x"}}, "cannot set OPENAI_API_KEY"),
        (["a"], {"env": {"N": 1}}, "names to text"),
        (["a"], {"max_turns": 0}, "max_turns must be more than 0"),
        (["a"], {"max_sampled_tokens": 1.5}, "whole number"),
    ],
)
def test_bad_arguments_are_named(command, options, said):
    with pytest.raises(pg.InputError, match=said):
        pg.Command(command, **options)
