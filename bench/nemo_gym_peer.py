"""NeMo Gym, installed and set up to start safely. The benchmarks and compat/ share this."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bench.common import INSTALL_TIMEOUT, PEERS, BenchError, run, venv_of
from bench.rollouts.trial import clean_env

OLDEST_PYTHON = (3, 13, 14)


@cache
def venv() -> Path:
    return venv_of("nemo-gym", _python())


@dataclass(frozen=True)
class Project:
    """A scratch folder for Gym's commands. Its path must be short, as Ray puts sockets in it."""

    folder: Path
    head_port: int

    @property
    def gym(self) -> Path:
        return venv() / "bin" / "gym"

    def env(self) -> dict[str, str]:
        """Gym always starts Ray, which must stay on this machine and apart from any other Ray."""
        # Without this file in HOME, Ray's dashboard asks cloud metadata addresses where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        env = clean_env(self.folder)
        return env | {
            "PATH": f"{venv() / 'bin'}{os.pathsep}{env['PATH']}",
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
            "RAY_TMPDIR": str(self.folder),
        }

    def settings(self, servers: Iterable[str]) -> dict[str, Any]:
        """The config for starting these, each given as KIND/IMPLEMENTATION."""
        for server in servers:
            # Gym would install itself again for each. They need nothing more, so they share.
            link = self.folder / "venvs" / server / ".venv"
            link.parent.mkdir(parents=True)
            link.symlink_to(venv())
        return {
            "head_server": {"host": "127.0.0.1", "port": self.head_port},
            "default_host": "127.0.0.1",
            "skip_venv_if_present": True,
            "uv_venv_dir": str(self.folder / "venvs"),
            "uv_cache_dir": str(self.folder / "uv"),
        }


def _python() -> Path:
    """An interpreter that is new enough: one on PATH, or else one from conda-forge."""
    prefix = PEERS / "python-3.13"
    ours, wanted = prefix / "bin" / "python", ".".join(map(str, OLDEST_PYTHON))
    for python in (shutil.which("python3.13"), shutil.which(ours)):
        if python and _new_enough(python):
            return Path(python)
    if not shutil.which("micromamba"):
        raise BenchError(f"It needs python3.13 ({wanted} or later) or micromamba on PATH.")
    create = ["micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
    run([*create, f"python>={wanted},<3.14"], timeout=INSTALL_TIMEOUT)
    return ours


def _new_enough(python: str) -> bool:
    check = f"import sys; sys.exit(sys.version_info < {OLDEST_PYTHON})"
    return run([python, "-c", check], timeout=60, check=False).status == 0
