"""Real containers, from an image made of this machine's own files."""

import asyncio
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from sandbox import guards

from pentagym import InputError
from pentagym.sandbox import Sandbox

pytestmark = pytest.mark.skipif(not shutil.which("podman"), reason="podman is not installed")

IMAGE = "localhost/pentagym-test"
PROGRAMS = ["python3", "bash", "cat", "env", "head", "ln", "ls", "rm", "setsid", "sleep"]
UNUSED = re.compile(r"/(test|config-.*|idlelib|lib2to3|pydoc_data|distutils|ensurepip)$")


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def make_archive(path):
    library = output("/usr/bin/python3", "-c", "import os; print(os.path.dirname(os.__file__))")
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS]
    extensions = Path(library.strip()).glob("lib-dynload/_ctypes.*")
    shared = set(re.findall(r"(/\S+) \(0x", output("ldd", *programs, *extensions)))
    with tarfile.open(path, "w", dereference=True) as archive:
        for file in {*programs, *shared, "/bin/bash"}:
            archive.add(file)
        archive.add(library.strip(), filter=lambda item: None if UNUSED.search(item.name) else item)


@pytest.fixture(scope="module")
def store():
    """Images and containers of our own, so the user's are neither seen nor touched."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        conf = Path(folder, "storage.conf")
        conf.write_text(
            f'[storage]\ndriver = "vfs"\nrunroot = "{folder}/run"\ngraphroot = "{folder}/graph"\n'
        )
        patch.setenv("CONTAINERS_STORAGE_CONF", str(conf))
        make_archive(f"{folder}/image.tar")
        try:
            output("podman", "import", "--change=ENV PATH=/usr/bin", f"{folder}/image.tar", IMAGE)
            limits = ["--pids-limit=9", "--memory=99m", "--ulimit=nofile=99", "--ulimit=nproc=99"]
            trial = ["podman", "run", "--rm", "--network=none", *limits, IMAGE, "env"]
            said = subprocess.run(trial, capture_output=True, text=True, check=True).stderr
        except subprocess.CalledProcessError as error:
            pytest.skip(f"podman cannot run containers here: {error.stderr}")
        if "Resource limits are not supported" in said:
            pytest.skip(f"podman cannot limit containers here: {said}")
        yield


@pytest.fixture(autouse=True)
def podman(settings, store, monkeypatch):
    monkeypatch.setenv("PENTAGYM_SANDBOX", "podman")
    monkeypatch.setenv("PENTAGYM_SANDBOX_IMAGE", IMAGE)


def containers():
    return output("podman", "ps", "--all", "--quiet")


def test_guards_hold_and_the_container_is_removed(monkeypatch):
    monkeypatch.setenv("ftp_proxy", os.environ["PENTAGYM_TEST_SECRET"])
    asyncio.run(guards.check(guards.GUARDS))
    assert not containers()


def test_a_killed_parent_leaves_no_container(kill_a_parent):
    kill_a_parent("setsid")
    asyncio.run(guards.until(lambda: not containers()))


def test_an_engine_that_ignores_a_limit_is_refused(tmp_path, monkeypatch):
    wrapper = tmp_path / "podman"
    wrapper.write_text(f'#!/bin/bash\nexec {shutil.which("podman")} "${{@/--memory*/--rm}}"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(InputError, match="does not enforce the limit on memory"):
        asyncio.run(Sandbox().run("true"))
    assert not containers()


def test_a_missing_image_says_how_to_get_it():
    with pytest.raises(InputError, match="podman pull localhost/absent"):
        asyncio.run(Sandbox(image="localhost/absent").run("true"))
