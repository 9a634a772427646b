import asyncio
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from sandbox import guards

import pentagym
from pentagym.sandbox import Sandbox
from pentagym.sandbox.backends import bubblewrap


@pytest.mark.parametrize("guard", guards.GUARDS, ids=lambda guard: guard.__name__)
def test_guard(guard):
    asyncio.run(guards.check([guard]))


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as an ordinary user")
def test_guards_hold_for_an_ordinary_user():
    # That user may be unable to read this checkout or its interpreter.
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(pentagym.__file__).parent, Path(folder, "pentagym"))
        shutil.copy(guards.__file__, folder)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        done = subprocess.run(
            ["/usr/bin/python3", "guards.py"],
            cwd=folder,
            env={"PATH": os.defpath}
            | {name: os.environ[name] for name in ("PENTAGYM_SANDBOX", "PENTAGYM_TEST_SECRET")},
            user=4242,
            group=4242,
            extra_groups=[],
            capture_output=True,
            text=True,
        )
    assert done.stdout == f"{len(guards.GUARDS)} guards held for user 4242\n", done.stderr


def test_a_killed_parent_leaves_no_process(kill_a_parent):
    kill_a_parent("setsid")


def test_of_the_hosts_folders_only_its_programs_are_there_and_no_home():
    async def scenario():
        async with Sandbox() as sandbox:
            return await sandbox.run("ls -A / /etc")

    top, etc = (set(part.split()[1:]) for part in asyncio.run(scenario()).stdout.split("\n\n"))
    assert top - {"bin", "sbin", "lib", "lib64"} == {"dev", "etc", "proc", "tmp", "usr", "work"}
    assert etc - {"alternatives", "ld.so.cache"} == {"group", "hosts", "passwd"}


def test_sandboxes_share_neither_files_nor_a_process_limit():
    async def scenario():
        async with Sandbox(processes=10) as first, Sandbox(processes=10) as second:
            await first.put("mine", "1")
            assert (await second.run("ls -A /work /tmp")).stdout == "/tmp:\n\n/work:\n"
            for sandbox in (first, second):
                assert (await guards.python(sandbox, guards.FORK_AT_MOST_30)).stdout == "9\n"

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "call", ["os.memfd_create('x')", "resource.prlimit(1, resource.RLIMIT_NOFILE, (9, 9))"]
)
def test_calls_that_dodge_a_limit_are_refused(call):
    async def scenario():
        async with Sandbox() as sandbox:
            return await guards.python(sandbox, f"import os, resource; {call}")

    assert "Function not implemented" in asyncio.run(scenario()).stderr


def test_private_folders_under_usr_are_hidden(monkeypatch):
    async def listing():
        async with Sandbox() as sandbox:
            return (await sandbox.run("ls -A /usr/share")).stdout

    assert asyncio.run(listing())
    monkeypatch.setattr(bubblewrap, "_PRIVATE", (Path("/usr/share"),))
    assert not asyncio.run(listing())


@pytest.mark.skipif(os.getuid() != 0, reason="only root is exempt from the limit")
def test_an_unenforced_process_limit_is_refused(monkeypatch):
    monkeypatch.setattr(bubblewrap, "unprivileged", list)
    with pytest.raises(pentagym.InputError, match="does not enforce the limit on processes"):
        asyncio.run(Sandbox().run("true"))


def test_the_whole_package_is_private():
    assert bubblewrap._PRIVATE[0].name == "pentagym"
    assert (bubblewrap._PRIVATE[0] / "envs").is_dir()
