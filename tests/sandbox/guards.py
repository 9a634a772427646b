"""What every real back end must hold to. It needs no pytest, so another user can run it too."""

import asyncio
import errno
import os
import socket
import tempfile
import uuid
from pathlib import Path

from pentagym.sandbox import Sandbox

FORK_AT_MOST_30 = """
import os, time
count = 0
try:
    while count < 30:
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        count += 1
except BlockingIOError:
    pass
print(count)
"""
FOUR_OF_30_MB = """
import os, time
os.fork(), os.fork()
data = b"x" * 30_000_000
time.sleep(60)
"""


def python(sandbox, code, **options):
    return sandbox.run("exec python3 -S -", stdin=code, **options)


def unique_sleep():
    """A command that ends by itself should a test fail, and a way to spot it from the host."""
    seconds = f"90.{uuid.uuid4().int % 10**12}"
    return f"sleep {seconds}", f"sleep\0{seconds}\0".encode()


def is_running(command_line):
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if file.read_bytes() == command_line:
                return True
        except OSError:
            continue
    return False


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


async def error_number(request):
    try:
        await request
    except OSError as error:
        return error.errno
    return None


async def host_loopback_is_unreachable(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        address = mock.getsockname()
        socket.create_connection(address).close()
        code = f"import socket; print(socket.socket().connect_ex({address}), socket.if_nameindex())"
        result = await python(sandbox, code)
    assert result.stdout == f"{errno.ECONNREFUSED} [(1, 'lo')]\n", result


async def host_files_are_invisible_even_through_links(sandbox):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "secret")
        file.write_text("host")
        file.chmod(0o666)
        file.parent.chmod(0o777)
        assert "No such file" in (await sandbox.run(f"cat {file}")).stderr
        assert (await sandbox.run(f"ln -s {file} link")).exit_code == 0
        assert await error_number(sandbox.get("link"))
        await error_number(sandbox.put("link", "changed"))
        assert file.read_text() == "host"


async def host_environment_is_invisible(sandbox):
    result = await sandbox.run("env; cat /proc/[0-9]*/environ")
    assert "LANG=C.UTF-8" in result.stdout
    assert os.environ["PENTAGYM_TEST_SECRET"] not in result.stdout


async def base_is_read_only(sandbox):
    for folder in ("/", "/usr/", "/etc/", "/dev/"):
        assert (await sandbox.run(f"echo > {folder}new-file")).exit_code, folder
    # A refused write may be the folder's permissions, and not the mount.
    code = "import os; print([os.statvfs(p).f_flag & os.ST_RDONLY for p in ('/', '/usr', '/etc')])"
    assert (await python(sandbox, code)).stdout == "[1, 1, 1]\n"


async def disk_is_limited(sandbox):
    for folder in ("/work", "/tmp", "/dev/shm"):
        result = await sandbox.run(f"head -c 3000000 /dev/zero > {folder}/big")
        assert "No space left" in result.stderr, result
        await sandbox.run(f"rm {folder}/big")
    assert await error_number(sandbox.put("big", bytes(3_000_000))) == errno.ENOSPC
    await sandbox.run("rm big")


async def timeout_kills_even_a_detached_process(sandbox):
    sleep, command_line = unique_sleep()
    await sandbox.run(f"echo kept > file; setsid {sleep} &")
    await until(lambda: is_running(command_line))
    result = await sandbox.run("sleep 60", timeout=0.05)
    assert (result.limit, result.exit_code) == ("time", 137)
    assert not is_running(command_line)
    assert await sandbox.get("file") == b"kept\n"


async def forks_stop_at_the_limit(sandbox):
    await sandbox.run("sleep 60", timeout=0.01)  # which leaves no other process
    assert (await python(sandbox, FORK_AT_MOST_30)).stdout == "9\n"
    await sandbox.run("sleep 60", timeout=0.01)
    assert (await sandbox.run("echo again")).stdout == "again\n"


async def memory_is_limited_for_one_process_and_for_all(sandbox):
    assert "MemoryError" in (await python(sandbox, "b'x' * 100_000_000")).stderr
    assert (await python(sandbox, FOUR_OF_30_MB)).limit == "memory"
    assert (await python(sandbox, "print(len(b'x' * 30_000_000))")).stdout == "30000000\n"


async def supervisor_is_out_of_reach(sandbox):
    await sandbox.run("for signal in INT TERM STOP KILL; do kill -$signal 1; done")
    assert "Permission denied" in (await sandbox.run("ls /proc/1/fd")).stderr
    await sandbox.run("ln -s /proc/self/maps own")
    assert await error_number(sandbox.get("own")) == errno.EACCES


GUARDS = [
    host_loopback_is_unreachable,
    host_files_are_invisible_even_through_links,
    host_environment_is_invisible,
    base_is_read_only,
    disk_is_limited,
    timeout_kills_even_a_detached_process,
    forks_stop_at_the_limit,
    memory_is_limited_for_one_process_and_for_all,
    supervisor_is_out_of_reach,
]


async def check(guards):
    async with Sandbox(memory_mb=80, processes=10, disk_mb=2) as sandbox:
        for guard in guards:
            await guard(sandbox)


if __name__ == "__main__":
    asyncio.run(check(GUARDS))
    print(f"{len(GUARDS)} guards held for user {os.getuid()}")
