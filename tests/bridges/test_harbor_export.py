"""Our environments as Harbor tasks, which are then run through `harbor:`."""

import asyncio
import json
import subprocess
import sys
import tomllib
import zipfile

import pytest
from harbor_tasks import on_host, play, prompt, write_files

import pentagym as pg
from pentagym.bridges.harbor.export import grader, package
from pentagym.bridges.harbor.export.package import write

FIX = "echo 'def double(x): return 2 * x' > solution.py"
SNOOP = (
    'echo \'open("/logs/verifier/reward.json", "w").write("{\\"reward\\": 1}"); '
    'double = len(open("/tests/task.json").read())\' > solution.py'
)
COMMANDS = {"right": FIX, "half": "true", "gone": "rm solution.py", '../"odd"': SNOOP}
TASKS = [
    {
        "id": name,
        "prompt": prompt(command),
        "files": {"solution.py": "def double(x): return x + 2\n"},
        "tests": "from solution import double\n"
        "def test_a(): assert double(2) == 4\ndef test_b(): assert double(5) == 10\n",
    }
    for name, command in COMMANDS.items()
]
ENV = """
import pentagym as pg
from harbor_export_helper import TASKS

def reference(task, messages):
    call = {{"name": "shell", "arguments": {{"command": {fix!r}}}}}
    return "Done." if messages[-1].role == "tool" else call

async def own(rollout):
    await rollout.state.sandbox.put("/tmp/try.py", "from solution import *; print(double(5))")
    return float((await rollout.state.sandbox.run("python3 - < /tmp/try.py")).stdout or 0) / 10

class Greedy(pg.Workspace):
    def __init__(self, task):
        super().__init__(task)
        task.data["files"]["solution.py"] = "changed"

class Extra(pg.Workspace):
    @pg.tool
    def hint(self) -> str:
        "Get a hint."

env = pg.Environment({tasks}, harness={harness}, reward={reward}, reference=reference)
"""


def environment(
    folder, reward, harness="pg.ToolLoop(pg.Workspace, system='Be brief.')", tasks="TASKS"
):
    source = ENV.format(fix=FIX, reward=reward, harness=harness, tasks=tasks)
    write_files(folder, {"env.py": source, "harbor_export_helper.py": f"TASKS = {TASKS!r}"})
    return str(folder / "env.py")


def test_unit_tests_give_the_same_rewards_after_the_round_trip(tmp_path):
    address = environment(tmp_path, "pg.reward.unit_tests(partial_credit=True)")
    result = write(address, {}, tmp_path / "out")
    assert (result.tasks, result.next) == (4, f"harbor run -p {tmp_path / 'out'} -a oracle")
    there = play(on_host(result.out))
    got = {r.task.data["metadata"]["pentagym_task"]: r.reward for r in there.values()}
    assert got == dict(zip(COMMANDS, [1, 0.5, 0, 0], strict=True))
    assert got == {name: r.reward for name, r in play(pg.load_environment(address)).items()}
    assert there["env-right"].task.prompt == f"Be brief.\n\n{prompt(FIX)}"
    report = pg.check(on_host(tmp_path / "out" / "env-half"))
    assert report.scores == {"the oracle solution": 1, "doing nothing": 0.5}


def test_the_unit_tests_grader_needs_only_the_standard_library(tmp_path):
    write(environment(tmp_path, "pg.reward.unit_tests()", tasks="TASKS[:1]"), {}, tmp_path / "o")
    with zipfile.ZipFile(tmp_path / "o/env-right/tests/pentagym.zip") as archive:
        archive.extractall(tmp_path / "alone")
    code = "import pentagym.sandbox.hidden_tests, pentagym.core.defaults"
    subprocess.run([sys.executable, "-E", "-S", "-c", code], cwd=tmp_path / "alone", check=True)


def test_a_workspace_that_changes_its_task_does_not_change_the_export(tmp_path):
    write(environment(tmp_path, "own", "pg.ToolLoop(Greedy)", "TASKS[:1]"), {}, tmp_path / "o")
    job = json.loads((tmp_path / "o/env-right/tests/task.json").read_text())
    assert job["task"]["data"]["files"] == {"solution.py": "def double(x): return x + 2\n"}


def test_any_other_reward_takes_its_code_to_the_verifiers_image(tmp_path):
    write(
        environment(tmp_path, "own", tasks="TASKS[:1], eval_tasks=TASKS[1:2]"), {}, tmp_path / "o"
    )
    tests = tmp_path / "o" / "eval" / "eval-half" / "tests"
    assert {path.name for path in (tests / "code").iterdir()} == {
        "env.py",
        "harbor_export_helper.py",
    }
    assert "pip install --no-cache-dir aiohttp==" in (tests / "Dockerfile").read_text()
    assert json.loads((tests / "task.json").read_text())["task"]["id"] == "half"
    config = tomllib.loads((tmp_path / "o/train/train-right/task.toml").read_text())
    assert config["verifier"]["environment_mode"] == "separate"


def test_an_installed_environment_is_loaded_by_name_in_the_verifier():
    kit = package._grading_kit(pg.Environment(["a"], reward=lambda r: 1), "code-repair", {})
    assert kit.job(pg.Task("a", id="0"))["name"] == "code-repair"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"reward": "own", "harness": "pg.ToolLoop()"}, "it has no sandbox"),
        ({"reward": "own", "harness": "pg.ToolLoop(Extra)"}, "would lack the tool hint"),
        ({"reward": "lambda rollout: len(rollout.reply)"}, "reads the conversation"),
        ({"reward": "own", "tasks": "[{'prompt': 'a', 'pair': (1, 2)}]"}, "JSON would change"),
        ({"reward": "pg.reward.unit_tests()", "tasks": "['a']"}, "not Python source"),
    ],
)
def test_what_harbor_could_not_run_is_refused_and_leaves_nothing(tmp_path, parts, message):
    with pytest.raises(pg.InputError, match=message):
        write(environment(tmp_path, **parts), {}, tmp_path / "new" / "out")
    assert not list(tmp_path.glob("new/*"))


def test_an_argument_that_holds_a_key_is_not_written_for_the_verifier(tmp_path):
    address = environment(tmp_path, "own")
    with (tmp_path / "env.py").open("a") as file:
        file.write("def keyed(api_key: str): return env\n")
    with pytest.raises(pg.InputError, match="key or password"):
        write(f"{address}:keyed", {"api_key": "never-given-to-pentagym"}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_harbors_own_tasks_need_no_export(tmp_path):
    with pytest.raises(pg.InputError, match="in Harbor's format already"):
        write(f"harbor:{tmp_path}", {}, tmp_path / "out")


def test_a_folder_of_the_users_is_not_replaced(tmp_path):
    with pytest.raises(pg.InputError, match="exists already"):
        write("code-repair", {}, write_files(tmp_path, {"mine": "kept"}))
    assert (tmp_path / "mine").read_text() == "kept"


def test_work_that_crashes_the_reward_gets_zero_and_an_outage_no_reward():
    async def scoring(error):
        raise error

    assert asyncio.run(grader._or_zero(scoring(FileNotFoundError("solution.py")))) == 0
    for error in (pg.Failure("The grader is down."), ModuleNotFoundError("numpy")):
        with pytest.raises(type(error)):
            asyncio.run(grader._or_zero(scoring(error)))
