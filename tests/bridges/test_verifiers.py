"""`verifiers:ID` without verifiers. compat/ runs the real one."""

import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pentagym as pg
from pentagym.bridges import pipes
from pentagym.bridges.verifiers import environment, packages, releases
from pentagym.models.protocols import Completion
from pentagym.rollout.fingerprint import describe_environment

STAND_IN = Path(__file__).with_name("verifiers_stand_in.py")
LEGACY, CURRENT = "def load_environment(): ...\n", '__all__ = ["MyTaskset"]\n'
PROJECT = '[project]\nname = "my-env"\ndependencies = ["verifiers", "nltk>=3"]\n'


def child(**settings):
    return pipes.Child([sys.executable, "-I", str(STAND_IN), pipes.__file__], {}, ".", settings)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return str(folder)


@pytest.fixture(scope="module")
def process():
    yield (started := child()).running()
    started.close()


@pytest.fixture
def load(tmp_path, monkeypatch):
    children = []

    def load(held_out=None, code=LEGACY, name="my_env.py", **settings):
        children.append(child(**settings))
        monkeypatch.setattr(releases, "choose", lambda *_: releases.LAST_LEGACY)
        monkeypatch.setattr(environment, "_child", lambda *_: children[-1])
        fill(tmp_path, {name: code})
        return pg.load_environment(f"verifiers:{tmp_path / name}", held_out=held_out)

    yield load
    for started in children:
        started.close()


def evaluate(env, out, model=None, **options):
    model = model or pg.ScriptedModel(lambda messages: messages[0].content)
    pg.evaluate(env, model, out=out / "run", limits=pg.Limits(max_failures=1), **options)
    return list(pg.read_rollouts(out / "run"))


@given(
    st.recursive(
        st.none() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_any_value_comes_back_as_it_went(process, value):
    assert process.ask("echo", value=value).result() == value


def test_a_call_that_hangs_holds_up_no_other_and_can_be_cancelled(process):
    hanging, large = process.ask("hang"), "x" * 2_000_000
    assert process.ask("echo", value=large).result() == large
    assert hanging.cancel() and process.ask("state").result()["cancelled"]


def test_a_process_that_is_stuck_is_replaced(monkeypatch):
    monkeypatch.setattr(pipes, "_STUCK_SECONDS", 0.01)
    stuck = (started := child()).running()
    stuck.ask("echo", value=1).result()
    stuck._outbox.put({"id": -1, "method": "block", "arguments": {}})
    # A line is read before the call on the line before it has begun, so one may still be answered.
    with pytest.raises(pipes.Problem, match="was stuck"):
        while True:
            stuck.ask("hang").cancel()
            with suppress(TimeoutError):
                stuck.ask("echo", value=1).result(0.1)
    assert started.running().ask("echo", value=2).result() == 2
    started.close()


def test_closing_ends_the_process_and_a_copy_starts_its_own():
    first = child()
    pid = first.running().ask("state").result()["pid"]
    second = pickle.loads(pickle.dumps(first))
    first.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert second.running().ask("echo", value=1).result() == 1
    second.close()


def test_a_package_that_does_not_load_is_bad_input_with_the_first_cause(load):
    with pytest.raises(pg.InputError, match=r"my_env.py: ValueError: cannot load .*the real cause"):
        load(broken=True)


def test_errors_are_failures_and_the_run_outlives_a_crash(load, tmp_path):
    env = load(words=["crash", "hello", "more", "outage", "raise", "nan"])
    crash, hello, more, outage, raised, nan = evaluate(env, tmp_path, concurrency=1)
    assert (hello.reward, hello.status, more.reward, more.status) == (
        5,
        "finished",
        4,
        "out_of_turns",
    )
    assert (hello.score.parts, hello.score.reasons) == ({"group": 1}, {"odd": "It was inf."})
    assert [r.reward for r in (crash, outage, raised, nan)] == [None] * 4
    assert [r.crashed for r in (crash, outage, raised, nan)] == [True, False, True, True]
    assert crash.status == outage.status == "harness_failed"
    assert raised.status == nan.status == "reward_failed"
    assert "status 7" in crash.error and "last words" in crash.error
    assert "is gone" in outage.error and "no such answer" in raised.error


def test_a_time_limit_before_any_reply_is_not_the_policys_doing(load, tmp_path):
    late, _ = evaluate(load(words=["late", "hello"]), tmp_path, concurrency=1)
    assert (late.status, late.reward) == ("harness_failed", None) and "first reply" in late.error


def test_an_error_after_a_reply_that_was_cut_off_is_still_a_failure(load, tmp_path):
    class CutOff(pg.ScriptedModel):
        async def complete(self, request):
            return Completion(pg.Message("assistant", request.messages[0].content), "token_limit")

    hello, outage = evaluate(load(words=["hello", "outage"]), tmp_path, CutOff([]), concurrency=1)
    assert (hello.status, hello.reward) == ("out_of_tokens", 5)
    assert (outage.status, outage.reward) == ("harness_failed", None)


def test_a_group_is_scored_together_and_one_fault_fails_one_sample(load, tmp_path):
    replies = iter(["a", "raise", "outage", "bb"])
    model = pg.ScriptedModel(lambda messages: next(replies))
    rollouts = evaluate(load(words=["x"], grouped=True), tmp_path, model, samples=4)
    assert {r.reply: r.reward for r in rollouts} == {"a": 1, "bb": 2, "raise": None, "outage": None}
    assert [r.score.parts["group"] for r in rollouts if r.score] == [3, 3]
    # Resumed, the outage is played again. The crash is kept, and so are the scores.
    replies = iter(["ccc"])
    rollouts = evaluate(load(words=["x"], grouped=True), tmp_path, model, samples=4)
    assert {r.reply: r.reward for r in rollouts} == {"a": 1, "bb": 2, "raise": None, "ccc": 3}


def test_held_out_splits_the_only_set(load):
    env = load(held_out="0.5", words=list("abcdefgh"))
    train, unseen = ({task.id for task in tasks} for tasks in (env.tasks, env.eval_tasks))
    assert train and unseen and train | unseen == set("abcdefgh") and not train & unseen


def test_a_resumed_run_notices_an_edit_but_not_a_move(load):
    first = describe_environment(load(words=["a"]))
    assert describe_environment(load(words=["a"], name="moved/my_env.py")) == first
    assert describe_environment(load(words=["a"], code=f"{LEGACY}x = 1")) != first


@pytest.mark.parametrize(
    ("files", "generation"),
    [
        ({"my_env.py": LEGACY, "helper.py": ""}, "legacy"),
        ({"my_env/__init__.py": 'from .a import load_environment\n__all__ = ["x"]'}, "legacy"),
        ({"my_env/__init__.py": "from .a import *", "my_env/a.py": LEGACY}, "legacy"),
        ({"src/my_env/__init__.py": CURRENT}, "current"),
        ({"my_env.py": CURRENT + LEGACY}, "current"),
        (
            {
                "pyproject.toml": "\ufeff" + PROJECT.replace("\n", "\r\n"),
                "my_env.py": "\ufeff" + LEGACY,
            },
            "legacy",
        ),
    ],
)
def test_a_folder_is_read_without_being_run(files, generation, tmp_path):
    package = packages.locate(fill(tmp_path, {"pyproject.toml": PROJECT} | files))
    assert (package.module, package.generation()) == ("my_env", generation)
    assert package.requires == ("verifiers", "nltk>=3")


def test_load_environment_is_found_in_a_submodule(tmp_path):
    files = {"my_env/__init__.py": "", "my_env/inner/game.py": LEGACY, "my_env/other.py": ""}
    package = packages.locate(fill(tmp_path, {"pyproject.toml": PROJECT} | files))
    assert (package.generation(), package.loader()) == ("legacy", "my_env.inner.game")


def test_a_name_is_found_where_vf_init_puts_it(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, {"environments/my_env/my_env.py": LEGACY}))
    assert packages.locate("my-env").entry == tmp_path / "environments/my_env/my_env.py"


@pytest.mark.parametrize(
    ("address", "files", "message"),
    [
        ("gsm8k", {}, "no such folder or file.*NAME==VERSION"),
        ("owner/name", {}, "prime env pull"),
        ("", {}, "no such folder"),
        ("--index-url=x==1", {}, "no such folder"),
        ("a.txt", {"a.txt": ""}, "not a package"),
        ("a.py", {"a.py": "x = 1"}, "neither a load_environment function nor a task set"),
        ("a.py", {"a.py": "def ("}, "Cannot read .*a.py"),
        (".", {"pyproject.toml": "[project"}, "Cannot read .*pyproject.toml"),
        (".", {"pyproject.toml": '[project]\ndependencies = "x"'}, "a list of texts"),
        (".", {"pyproject.toml": PROJECT}, "has no my_env.py"),
        (".", {"pyproject.toml": PROJECT + "[tool.uv.sources]\nNLTK = 1"}, "Cannot read"),
        (".", {"pyproject.toml": PROJECT + 'requires-python = "new"'}, "Cannot read"),
        (
            "a",
            {"a/__init__.py": "", "a/b.py": LEGACY, "a/c.py": LEGACY},
            "load_environment in each of a.b, a.c",
        ),
        (
            ".",
            {"pyproject.toml": PROJECT.replace("nltk", "PentaGym"), "a.py": LEGACY},
            "on Pentagym",
        ),
        (
            ".",
            {"pyproject.toml": PROJECT.replace("nltk", "-e x"), "a.py": LEGACY},
            "not a requirement",
        ),
    ],
)
def test_bad_input_is_refused_before_any_install(address, files, message, tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, files))
    monkeypatch.delattr(packages.install, "installed")
    with pytest.raises(pg.InputError, match=message):
        pg.load_environment(f"verifiers:{address}")
