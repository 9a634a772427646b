"""mini-swe-agent, in a virtual environment made from the Python that the sandbox sees."""

import shlex
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.harness.agents.presets.preset import Preset, Variables
from pentagym.sandbox import Sandbox
from pentagym.sandbox.backends.bubblewrap import SYSTEM_PATH
from pentagym.system.install import run, virtual_environment
from pentagym.system.peers import table, version_of

_VARIABLES = {
    "MSWEA_CONFIGURED": "true",
    "MSWEA_SILENT_STARTUP": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
# Its command takes the task only as an argument, and an argument's length is limited.
_START = (
    "import sys; from minisweagent.run.mini import app; "
    "app([*sys.argv[1:], '--task', sys.stdin.buffer.read().decode()])"
)
_FLAGS = ("--yolo", "--exit-immediately", "--cost-limit=0", "--model=openai/policy")
_VERSION = "from importlib.metadata import version; print(version('mini-swe-agent'))"


@dataclass(frozen=True)
class MiniSweAgent(Preset):
    name: str = "mini-swe-agent"
    version: str = version_of("mini-swe-agent")
    memory_mb: int = 512
    processes: int = 16

    def install(self, backend: str) -> Path | None:
        if backend in ("container", "image"):
            return None  # packages built for this machine's Python would not fit the image's
        python, tag = _system_python()
        name, pins = f"{self.name}-{self.version}-{tag}", table().environments[self.name].install
        return virtual_environment(name, python, pins, copy=True)

    async def launch(
        self, sandbox: Sandbox, folder: str | None, given: Variables
    ) -> tuple[list[str], Variables]:
        if folder is None:
            found = await sandbox.run(shlex.join(["python3", "-I", "-c", _VERSION]))
            if found.stdout.strip() != self.version:
                raise InputError(
                    f"The sandbox's image needs: pip install {self.name}=={self.version}"
                )
        python = "python3" if folder is None else f"{folder}/bin/python"
        # With -I, the task's files cannot shadow the agent's modules.
        return [python, "-I", "-c", _START, *_FLAGS], _VARIABLES


@cache
def _system_python() -> tuple[str, str]:
    python = shutil.which("python3", path=SYSTEM_PATH) or sys.executable
    return python, run([python, "-I", "-c", "import sys; print(sys.implementation.cache_tag)"])
