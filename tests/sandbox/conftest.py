import asyncio
import subprocess
import sys

import pytest
from sandbox.guards import is_running, unique_sleep, until

from pentagym.sandbox.backends import choice

PARENT = """
import asyncio, sys
from pentagym.sandbox import Sandbox
asyncio.run(Sandbox(timeout=90).run(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("PENTAGYM_SANDBOX", "bubblewrap")
    monkeypatch.setenv("PENTAGYM_TEST_SECRET", "do-not-show")
    monkeypatch.delenv("PENTAGYM_SANDBOX_IMAGE", raising=False)
    monkeypatch.delenv("PENTAGYM_UNSAFE_HOST", raising=False)


@pytest.fixture
def unprobed(monkeypatch):
    monkeypatch.setattr(choice, "_working", {})


@pytest.fixture
def kill_a_parent():
    """Kills a program in the middle of a command, and waits for the command to be gone."""

    def kill(prefix):
        sleep, command_line = unique_sleep()
        with subprocess.Popen([sys.executable, "-c", PARENT, f"{prefix} {sleep} & wait"]) as parent:
            try:
                asyncio.run(until(lambda: is_running(command_line) or parent.poll() is not None))
                assert parent.poll() is None
            finally:
                parent.kill()
        asyncio.run(until(lambda: not is_running(command_line)))

    return kill
