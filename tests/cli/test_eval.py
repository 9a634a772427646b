import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from functools import partial

import pytest

from pentagym.cli import _with_ray_address


def lines(tmp_path):
    return [json.loads(line) for line in (tmp_path / "run/rollouts.jsonl").read_text().splitlines()]


def assert_finishes_the_job(evaluate, tmp_path):
    saved = (tmp_path / "run/rollouts.jsonl").read_bytes()
    assert 0 < saved.count(b"\n") < 60
    assert json.loads(evaluate("--json").stdout)["rollouts"] == 60
    assert (tmp_path / "run/rollouts.jsonl").read_bytes().startswith(saved[: saved.rindex(b"\n")])
    assert sorted(line["task_id"] for line in lines(tmp_path)) == sorted(f"t{n}" for n in range(60))


def test_json_is_all_that_standard_output_holds(evaluate, tmp_path):
    done = evaluate("--json", "--samples=2", "--limit=5", "--price=1,5")
    result = json.loads(done.stdout)
    assert (done.returncode, result["rollouts"], result["failed"], result["mean_reward"]) == (
        0,
        10,
        0,
        1,
    )
    assert result["seconds"] > 0 and result["cost"] == pytest.approx(0.002)
    assert "a tool that prints" in done.stderr
    assert {(line["status"], line["reward"]) for line in lines(tmp_path)} == {("finished", 1)}
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert (run["format_version"], run["settings"]["model"]) == (1, "adder")
    assert run["versions"]["pentagym"]


def test_the_summary_is_readable_and_takes_a_task_file(evaluate, tmp_path):
    (tmp_path / "mine.csv").write_text("Ask;Sum\r\nAdd 1 and 2.;3\r\nAdd 1 and 1.;3\r\n")
    done = evaluate("--tasks=mine.csv", "--column=prompt=Ask", "--column=answer=Sum", "--samples=2")
    assert done.stdout.startswith("Reward    0.500 (95%: ")
    assert "4 scored on 2 tasks, 0 failed" in done.stdout and "pass^k" in done.stdout


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)]
)
def test_the_same_command_finishes_an_interrupted_run(sent, status, evaluate, server, tmp_path):
    count = itertools.count()
    server.on_request = lambda: next(count) == 40 and process.send_signal(sent)
    # A shell that runs the tests in the background has them ignore Ctrl-C.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = evaluate("--concurrency=4", start=subprocess.Popen, preexec_fn=listen)
    _, errors = process.communicate()
    assert process.returncode == status and "Traceback" not in errors
    assert_finishes_the_job(evaluate, tmp_path)


def test_the_same_command_finishes_a_run_that_could_not_write(evaluate, tmp_path):
    done = evaluate(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert done.returncode == 1 and "Cannot write run/rollouts.jsonl" in done.stderr
    assert "Traceback" not in done.stderr
    assert_finishes_the_job(evaluate, tmp_path)


def test_a_wrong_model_name_is_one_line_and_can_be_put_right(evaluate):
    done = evaluate("--model=missing")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "missing" in done.stderr
    assert evaluate("--limit=2").returncode == 0
    refused = evaluate("--model=other")
    assert refused.returncode == 2 and "model was 'adder' and is now 'other'" in refused.stderr


def test_a_key_reaches_its_endpoint_and_no_file_even_through_a_task(evaluate, server, tmp_path):
    key = "sk-live-0123456789abcdefXYZ"
    (tmp_path / "leak.jsonl").write_text(
        json.dumps({"prompt": f"Add 1 and 2. {key}"[:12], "note": key})
    )
    variables = os.environ | {"MINE": key, "OPENAI_API_KEY": "sk-for-somebody-else-000000"}
    done = evaluate("--api-key-env=MINE", "--tasks=leak.jsonl", env=variables)
    assert done.returncode == 0 and server.keys == {f"Bearer {key}"}
    written = "".join(file.read_text() for file in (tmp_path / "run").iterdir())
    assert key not in written + done.stdout + done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--samples=0"], "samples must be more than 0"),
        (["--tasks=nowhere.csv"], "nowhere.csv"),
        (["--tasks=twice.jsonl"], "line 2"),
        (["--arg=size=3"], "takes no arguments"),
        (["--api-key-env=NOT_SET_ANYWHERE"], "not set"),
        (["--price=1"], "two numbers"),
        (["--out=twice.jsonl"], "Cannot make the folder"),
    ],
)
def test_bad_input_is_status_2_before_any_model_call(words, said, evaluate, server, tmp_path):
    (tmp_path / "twice.jsonl").write_text('{"id": 1, "prompt": "a"}\n' * 2)
    done = evaluate(*words)
    assert (done.returncode, done.stdout, server.keys) == (2, "", set())
    assert said in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_mistake_in_the_users_file_shows_only_their_frames(evaluate, tmp_path):
    (tmp_path / "project/env.py").write_text("def broken():\n    return 1 / 0\n\nbroken()\n")
    done = evaluate()
    assert done.returncode == 2 and "ZeroDivisionError" in done.stderr
    assert done.stderr.count('File "') == done.stderr.count('env.py", line') == 2


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("import pentagym.cli", "asyncio pydantic aiohttp rich"),
        ("import pentagym as pg; [getattr(pg, n) for n in pg.__all__]", "torch numpy ray datasets"),
    ],
)
def test_heavy_libraries_are_imported_only_when_needed(code, heavy):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not set(heavy.split()) & set(loaded.stdout.split())


def test_a_missing_extra_is_one_line_with_the_command(pentagym, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    done = pentagym("train", "project/env.py", "--model=m", env=os.environ | {"PYTHONPATH": "."})
    assert done.returncode == 2
    assert done.stderr.endswith(" -m pip install 'pentagym[train]'\n")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("--ray", "--ray=local"),
        ("--ray env.py:a --json", "--ray=local env.py:a --json"),
        ("--ray head:6379", "--ray head:6379"),
    ],
)
def test_the_address_after_ray_is_optional(given, meant):
    assert _with_ray_address(given.split()) == meant.split()


def test_a_mistake_in_the_flags_is_json_too(pentagym):
    done = pentagym("eval", "project/env.py", "--json")
    assert done.returncode == 2 and "--model" in json.loads(done.stdout)["error"]
