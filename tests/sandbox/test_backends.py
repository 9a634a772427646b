import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hub.packages import StockClerk, serving
from sandbox.guards import is_running, unique_sleep, until

from pentagym import InputError
from pentagym.core.errors import SandboxFailure
from pentagym.sandbox import Sandbox


def run(command):
    async def scenario():
        async with Sandbox() as sandbox:
            return await sandbox.run(command)

    return asyncio.run(scenario())


@pytest.mark.parametrize("flag", ["", "0"])
def test_with_no_back_end_nothing_runs_and_the_error_says_what_to_do(
    flag, unprobed, monkeypatch, tmp_path
):
    monkeypatch.delenv("PENTAGYM_SANDBOX")
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", flag)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt-get install bubblewrap.*docker.*--unsafe-host"):
        run(f"echo > {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


ENV_THAT_RUNS_A_COMMAND = """
import pentagym as pg

async def reward(rollout):
    async with pg.Sandbox() as sandbox:
        return (await sandbox.run(f"echo > {__file__}.ran")).exit_code

env = pg.Environment(["Hello."], reward=reward)
"""


@pytest.mark.parametrize(("flags", "status"), [([], 2), (["--unsafe-host"], 0)])
def test_the_command_line_uses_the_host_only_with_its_flag(flags, status, tmp_path):
    (tmp_path / "env.py").write_text(ENV_THAT_RUNS_A_COMMAND)
    (tmp_path / "bash").symlink_to("/bin/bash")  # and no back end
    with serving(StockClerk) as host:
        command = ["eval", "env.py", "--model=m", f"--base-url=http://{host}/v1", *flags]
        done = subprocess.run(
            [sys.executable, "-m", "pentagym", *command],
            cwd=tmp_path,
            env=os.environ | {"PATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
    assert (done.returncode, (tmp_path / "env.py.ran").exists()) == (status, bool(flags)), done
    assert ("apt-get install bubblewrap" in done.stderr) != bool(flags)


def test_the_host_cannot_be_chosen_as_a_back_end(monkeypatch):
    monkeypatch.setenv("PENTAGYM_SANDBOX", "host")
    with pytest.raises(InputError, match="one of: bubblewrap, podman, docker"):
        run("true")


def test_a_back_end_that_stops_working_is_a_failure(monkeypatch, tmp_path):
    run("true")
    (tmp_path / "bwrap").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    with pytest.raises(SandboxFailure, match="could not start") as raised:
        run("true")
    assert type(raised.value) is SandboxFailure  # and so no crash


def test_the_unsafe_host_warns_and_tidies_up(unprobed, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")
    (tmp_path / "outside").write_text("host")
    sleep, command_line = unique_sleep()

    async def scenario():
        async with Sandbox() as sandbox:
            await sandbox.shell(f"ln -s {tmp_path}/outside link; {sleep} &")
            await until(lambda: is_running(command_line))
            assert (await sandbox.run("cat link")).stdout == "host"
            with pytest.raises(PermissionError):
                await sandbox.put("link", "changed")
            assert (await sandbox.run("sleep 60", timeout=0.05)).limit == "time"
            await until(lambda: not is_running(command_line))
            return Path((await sandbox.run("pwd")).stdout.strip())

    folder = asyncio.run(scenario())
    assert folder.name.startswith("pentagym-") and not folder.exists()
    assert "no limit on memory" in caplog.text


def test_a_killed_parent_leaves_nothing_on_the_unsafe_host(monkeypatch, kill_a_parent, tmp_path):
    monkeypatch.setenv("PENTAGYM_UNSAFE_HOST", "1")
    kill_a_parent(f"pwd > {tmp_path}/folder;")
    folder = Path((tmp_path / "folder").read_text().strip())
    asyncio.run(until(lambda: not folder.exists()))
