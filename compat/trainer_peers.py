"""The environments of the outside trainers, and how a script is run in one."""

import json
import os
import tomllib
from functools import cache
from pathlib import Path

from bench.common import INSTALL_TIMEOUT, ROOT, run, venv_of
from pentagym.system.peers import table

QUIET = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PYTHONDONTWRITEBYTECODE": "",  # or a peer installed without bytecode is compiled on each run
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "UNSLOTH_AUTO_INSTALL": "0",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "UNSLOTH_DISABLE_UPDATE_CHECK": "1",
    "WANDB_MODE": "disabled",
}


@cache
def python_of(peer: str) -> Path:
    """The peer's interpreter, which imports this checkout too."""
    later = [words.split() for words in table().environments[peer].then]
    folder = venv_of(peer)
    # Not `with_pentagym`, which would rebuild the environment that the benchmarks share.
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    stamp, wanted = folder / "added.txt", repr([later, needs])
    if not stamp.exists() or stamp.read_text() != wanted:
        for arguments in [[f"--editable={ROOT}"], *later]:
            run([folder / "bin/pip", "install", "--quiet", *arguments], timeout=INSTALL_TIMEOUT)
        stamp.write_text(wanted)
    return folder / "bin/python"


def run_in(peer: str, *command: str | Path, cwd: Path, timeout: float = 1800) -> str:
    """Run a script, and give the last line that it printed."""
    # No test starts Ray. Should verl ever do so, this keeps it from asking for cloud metadata.
    home = cwd / "home"
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    own = {"OMP_NUM_THREADS": "1", "HF_HOME": str(Path.home() / ".cache/huggingface")}
    env = own | dict(os.environ) | QUIET | {"HOME": str(home)}
    done = run([python_of(peer), *command], timeout=timeout, env=env, cwd=cwd)
    return done.stdout.splitlines()[-1]


def probe(peer: str, script: str, *arguments: str | Path, cwd: Path) -> dict:
    return json.loads(run_in(peer, ROOT / "compat" / script, *arguments, cwd=cwd))
