"""On a real local Ray with two workers. It is only ever started by `local_ray`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

import pentagym as pg
from pentagym.rollout.ray.cluster import local_ray

ray = pytest.importorskip("ray")

HOME = os.environ.get("HOME")
KEY = "sk-9f8e7d6c5b4a-for-ray"
ADD = pg.ScriptedModel([{"name": "add", "arguments": {"a": 1, "b": 2}}, "3"])


@pytest.fixture(scope="module")
def cluster():
    """Its folder, which is also its HOME."""
    others = set(psutil.Process().children(recursive=True))
    with local_ray(cpus=2):
        folder = Path(ray._private.worker._global_node.get_temp_dir_path())
        yield folder
        started = set(psutil.Process().children(recursive=True)) - others
    assert not folder.exists()
    alive = psutil.wait_procs(started, timeout=20)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def load(folder, source):
    header = "import asyncio, functools, os, pathlib, threading, time\nimport pentagym as pg\n"
    (folder / "env.py").write_text(header + textwrap.dedent(source))
    return pg.load_environment(folder / "env.py")


def lines(out):
    return [json.loads(line) for line in (out / "rollouts.jsonl").read_text().splitlines()]


def test_files_reach_workers_and_results_match_a_run_without_ray(cluster, tmp_path):
    (tmp_path / "ray_sibling.py").write_text(
        "import dataclasses, functools\n"
        "@dataclasses.dataclass\nclass Bonus:\n    value: int\n"
        "@functools.cache\ndef fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
    )
    env = load(
        tmp_path,
        """
        import ray_sibling

        class Sums:
            def __init__(self):
                self.lock, self.total = threading.Lock(), 0  # so that it cannot be pickled

            @pg.tool
            def add(self, a: int, b: int) -> int:
                self.total += a + b
                return a + b

        def reward(rollout):
            value = rollout.state.total + ray_sibling.fib(rollout.task.data["bonus"].value)
            return pg.Score(value, {"pid": os.getpid()}, {"home": os.environ.get("HOME")})

        tasks = [pg.Task("Add.", data={"bonus": ray_sibling.Bonus(n)}) for n in range(6)]
        env = pg.Environment(tasks, harness=pg.ToolLoop(Sums), reward=reward)
        """,
    )
    here = pg.evaluate(env, ADD, samples=2, out=tmp_path / "here")
    for file in ("env.py", "ray_sibling.py"):
        (tmp_path / file).unlink()
    spread = pg.evaluate(env, ADD, samples=2, out=tmp_path / "spread", ray=True)

    def essence(name):
        records = lines(tmp_path / name)
        return {(r["task_id"], r["sample"]): (r["reward"], r["task"], r["turns"]) for r in records}

    assert (spread.rollouts, spread.mean_reward) == (here.rollouts, here.mean_reward) == (12, 5)
    assert essence("spread") == essence("here")
    records = lines(tmp_path / "spread")
    by_worker = Counter(record["parts"]["pid"] for record in records)
    assert list(by_worker.values()) == [6, 6] and os.getpid() not in by_worker
    assert {record["reasons"]["home"] for record in records} == {HOME} == {os.environ.get("HOME")}


def test_a_killed_worker_loses_and_doubles_nothing(cluster, tmp_path):
    env = load(
        tmp_path,
        """
        FOLDER = pathlib.Path(__file__).parent

        async def reward(rollout):
            if int(rollout.task.id) >= 10:
                (FOLDER / f"{os.getpid()}.pid").touch()
                while not (FOLDER / "killed").exists():
                    await asyncio.sleep(0.01)
            return 1

        env = pg.Environment([{"id": n, "prompt": "Go."} for n in range(40)], reward=reward)
        """,
    )

    async def kill_one():
        while len(files := list(tmp_path.glob("*.pid"))) < 2:
            await asyncio.sleep(0.01)
        os.kill(int(files[0].stem), signal.SIGKILL)
        (tmp_path / "killed").touch()

    killer = threading.Thread(target=asyncio.run, args=(asyncio.wait_for(kill_one(), 120),))
    killer.start()
    summary = pg.evaluate(env, pg.ScriptedModel("ok"), concurrency=8, out=tmp_path / "r", ray=True)
    killer.join()
    assert (summary.rollouts, summary.failed) == (40, 0)
    assert sorted(int(record["task_id"]) for record in lines(tmp_path / "r")) == list(range(40))


def test_a_rollout_that_kills_its_worker_fails_alone_and_is_retried_on_resuming(cluster, tmp_path):
    env = load(
        tmp_path,
        """
        FOLDER = pathlib.Path(__file__).parent

        async def reward(rollout):
            (FOLDER / f"{rollout.task.id}.began").touch()
            if not (FOLDER / "mended").exists():
                if rollout.task.id == "0":
                    while len(list(FOLDER.glob("*.began"))) < 4:
                        await asyncio.sleep(0.01)
                    (FOLDER / "crashed").write_text(str(os.getpid()))
                    os._exit(1)
                # Stay until the first crash, so that it has a bystander.
                while not (FOLDER / "crashed").exists():
                    await asyncio.sleep(0.01)
            return 1

        env = pg.Environment([{"id": n, "prompt": "Go."} for n in range(4)], reward=reward)
        """,
    )
    first = pg.evaluate(env, pg.ScriptedModel("ok"), out=tmp_path / "r", ray=True)
    [failed] = [record for record in lines(tmp_path / "r") if record["reward"] is None]
    assert (first.rollouts, failed["task_id"], failed["status"]) == (3, "0", "harness_failed")
    assert "Ray worker died" in failed["error"]

    (tmp_path / "mended").touch()
    second = pg.evaluate(env, pg.ScriptedModel("ok"), out=tmp_path / "r", ray=True)
    assert (second.rollouts, second.failed, len(lines(tmp_path / "r"))) == (4, 0, 5)


class WrongKey(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.keys.add(self.headers["Authorization"])
        body = json.dumps({"error": {"message": f"Wrong key: {KEY}"}}).encode()
        self.send_response(401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def test_a_run_error_is_the_same_line_and_the_key_reaches_no_log(cluster, tmp_path):
    env = load(
        tmp_path,
        f"""
        async def harness(episode):
            print("my key is {KEY}", flush=True)
            await episode.chat("Go.")

        env = pg.Environment([{{"prompt": "Go."}}], harness=harness, reward=lambda rollout: 1)
        """,
    )
    messages = []
    with ThreadingHTTPServer(("127.0.0.1", 0), WrongKey) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        for spread in (False, True):
            server.keys = set()
            with pytest.raises(pg.RunError) as caught:
                pg.evaluate(env, "m", base_url=url, api_key=KEY, out=tmp_path / "r", ray=spread)
            messages.append(str(caught.value))
            assert f"Bearer {KEY}" in server.keys
        server.shutdown()
    assert messages[0] == messages[1]
    logs = b"".join(file.read_bytes() for file in cluster.rglob("*") if file.is_file())
    assert b"my key is [redacted]" in logs and KEY.encode() not in logs


def test_a_script_joins_by_address_and_leaves_the_cluster_running(cluster, tmp_path):
    script = """
        import sys
        import pentagym as pg

        def reward(rollout):
            raise pg.InputError("The rubric is missing.")

        env = pg.Environment([{"prompt": "Go."}], reward=reward)
        try:
            pg.evaluate(env, pg.ScriptedModel("ok"), ray=sys.argv[1])
        except pg.InputError as error:
            print(error)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "script.py", ray.get_runtime_context().gcs_address],
        cwd=tmp_path,
        env=os.environ | {"HOME": str(cluster), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout == "The rubric is missing.\n", done.stderr
    assert ray.cluster_resources()["CPU"] == 2


def test_ray_uses_only_loopback_and_its_processes_have_the_scratch_home(cluster):
    processes = psutil.Process().children(recursive=True)
    [server] = [process for process in processes if process.name() == "gcs_server"]
    assert server.environ()["HOME"] == str(cluster)
    assert server.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert "type: local" in (cluster / "ray_bootstrap_config.yaml").read_text()
    hosts = set()
    for process in processes:
        try:
            sockets = process.net_connections()
        except psutil.NoSuchProcess:
            continue
        hosts |= {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_group_runs_on_one_worker_and_resumes_with_its_scored_samples(cluster, tmp_path):
    env = load(
        tmp_path,
        """
        from pentagym.reward.group import score_together

        async def size(rollouts):
            return [pg.Score(len(rollouts))] * len(rollouts)

        async def reward(rollout):
            return await score_together(size, rollout)

        reward.needs_group = True
        env = pg.Environment([{"prompt": "Go."}], reward=reward)
        """,
    )
    pg.evaluate(env, pg.ScriptedModel("ok"), samples=2, out=tmp_path / "r")
    pg.evaluate(env, pg.ScriptedModel("ok"), samples=4, out=tmp_path / "r", ray=True)
    assert [record["reward"] for record in lines(tmp_path / "r")] == [2, 2, 4, 4]
