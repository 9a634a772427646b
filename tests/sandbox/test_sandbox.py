import asyncio
from pathlib import Path

import pytest
from sandbox.guards import is_running, unique_sleep, until

from pentagym import InputError
from pentagym.core.errors import SandboxCrash, SandboxFailure
from pentagym.sandbox import Result, Sandbox


def in_sandbox(**options):
    """Turns an async function of a sandbox into a test."""

    def wrap(scenario):
        async def opened():
            async with Sandbox(**options) as sandbox:
                await scenario(sandbox)

        return lambda: asyncio.run(opened())

    return wrap


@in_sandbox()
async def test_run_gives_streams_and_status(sandbox):
    assert await sandbox.run("cat; echo no >&2; exit 3", stdin="é") == Result(3, "é", "no\n")
    assert await sandbox.run(r"printf '\xff'; kill -TERM $$") == Result(143, "\ufffd", "")
    assert await sandbox.run("yes | head -1") == Result(0, "y\n", "")
    assert (await sandbox.run("wc -c", stdin=bytes(3_000_000))).stdout == "3000000\n"
    assert (await sandbox.run("true", stdin=bytes(3_000_000))).exit_code == 0
    assert "too long" in (await sandbox.run("#" * 200_000)).stderr


@in_sandbox()
async def test_the_shell_keeps_its_state_through_mistakes(sandbox):
    await sandbox.shell("mkdir a; cd a; name=kept; sleep 60 &")
    for mistake in ("echo 'open", "echo $(", "if", "false", "exec 3>&-; false"):
        assert (await sandbox.shell(mistake)).exit_code
    assert await sandbox.shell("cat") == Result(0, "", "")
    assert (await sandbox.shell("printf $name$PWD; jobs -r | wc -l")).stdout == "kept/work/a1\n"
    assert (await sandbox.run("pwd")).stdout == "/work\n"


@in_sandbox()
async def test_a_new_shell_follows_an_exit_or_a_timeout(sandbox):
    assert (await sandbox.shell("cd /tmp; exit 7")).exit_code == 7
    assert (await sandbox.shell("pwd; cd /tmp")).stdout == "/work\n"
    assert (await sandbox.shell("sleep 60", timeout=0.05)).limit == "time"
    assert await sandbox.shell("pwd") == Result(0, "/work\n", "")


@in_sandbox(output_bytes=10)
async def test_long_output_keeps_both_ends_and_says_it_was_cut(sandbox):
    result = await sandbox.run("printf start; head -c 1000000 /dev/zero; printf 'end!!'")
    assert result.stdout == "start\n[... 1000000 bytes of output were cut ...]\nend!!"
    assert (await sandbox.run("printf 0123456789")).stdout == "0123456789"
    assert (await sandbox.run("yes", timeout=0.1)).limit == "time"


@in_sandbox(files={"deep/er/start.txt": "longer text"})
async def test_files_go_in_and_out(sandbox):
    assert (await sandbox.run("cat deep/er/start.txt")).stdout == "longer text"
    for content in (bytes(range(256)) * 9000, b"short"):
        await sandbox.put("deep/er/start.txt", content)
        assert await sandbox.get("/work/deep/er/start.txt") == content


@in_sandbox()
async def test_odd_files_are_errors_and_not_hangs(sandbox):
    await sandbox.run("mkfifo pipe; ln -s loop loop; truncate -s 1T sparse")
    for path in ("absent", "pipe", "loop", "sparse", ".", "../usr/bin/env", "/dev/zero", "x" * 999):
        with pytest.raises(OSError):
            await sandbox.get(path)
    for path in ("pipe", "loop", ".", "/usr/new", "a/" * 3000):
        with pytest.raises(OSError):
            await sandbox.put(path, "text")
    assert (await sandbox.run("echo alive")).stdout == "alive\n"


@in_sandbox()
async def test_calls_at_once_each_get_their_own_result(sandbox):
    results = await asyncio.gather(*(sandbox.shell(f"echo {n}") for n in range(10)))
    assert [int(result.stdout) for result in results] == list(range(10))


@in_sandbox()
async def test_cancelling_a_command_ends_it(sandbox):
    sleep, command_line = unique_sleep()
    running = asyncio.create_task(sandbox.run(sleep))
    await until(lambda: is_running(command_line))
    running.cancel()
    await asyncio.wait([running])
    assert not is_running(command_line)
    with pytest.raises(SandboxFailure, match="has stopped"):
        await sandbox.run("true")


@in_sandbox()
async def test_a_sandbox_that_dies_is_a_crash(sandbox):
    sandbox._connection._process.kill()
    with pytest.raises(SandboxCrash, match="died"):
        await sandbox.run("sleep 60")


@in_sandbox()
async def test_a_wrong_type_is_named_and_does_no_harm(sandbox):
    with pytest.raises(TypeError, match="must be text, not list"):
        await sandbox.run(["ls", "-l"])
    with pytest.raises(TypeError, match="must be text or bytes, not dict"):
        await sandbox.put("a.json", {})
    assert (await sandbox.run("echo fine")).stdout == "fine\n"


def test_closing_leaves_no_process_or_descriptor():
    sleep, command_line = unique_sleep()

    async def scenario():
        before = len(list(Path("/proc/self/fd").iterdir()))
        async with Sandbox() as sandbox:
            await sandbox.shell(f"setsid {sleep} &")
            await until(lambda: is_running(command_line))
        assert not is_running(command_line)
        assert len(list(Path("/proc/self/fd").iterdir())) <= before
        with pytest.raises(SandboxFailure, match="closed"):
            await sandbox.run("true")

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"disk_mb": 0},
        {"memory_mb": 0.5},
        {"files": ["a"]},
        {"files": {"a": 1}},
        {"timeout": None},
        {"processes": True},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Sandbox(**options)


def test_a_starting_file_that_cannot_be_written_is_named():
    with pytest.raises(InputError, match="/etc/new: Outside the work folder"):
        asyncio.run(Sandbox(files={"/etc/new": ""}).run("true"))
