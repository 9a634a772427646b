"""The environments of the outside trainers, and how a script is run in one."""

import json
import os
import tomllib
from functools import cache
from pathlib import Path

from bench.common import INSTALL_TIMEOUT, ROOT, peer_venv, run
from bench.training.__main__ import TRL

TORCH = "torch==2.13.0"
# What follows "then" is installed into the finished environment, with those arguments of pip.
PINS = {
    "trl": [*TRL, "then requests"],  # shared with the benchmarks; its vLLM client needs requests
    # What unsloth==2026.1.4 allows at most. That release itself does not import without a GPU.
    "trl-0.24.0": [TORCH, "datasets==4.3.0", "transformers==4.57.6", "trl==0.24.0"],
    "unsloth-2026.10.9": [
        *(TORCH, "transformers==5.17.0", "datasets==4.3.0", "trl==1.15.0", "peft"),
        *("sentencepiece", "protobuf", "tyro", "einops", "pillow", "msgspec", "hf_transfer"),
        *("nest-asyncio", "structlog", "wheel"),
        # Their other dependencies are for GPUs, and would replace torch.
        "then --no-deps unsloth==2026.10.9 unsloth_zoo==2026.10.9",
    ],
    "verl-0.9.1": [
        *(TORCH, "transformers==5.10.4", "verl==0.9.1"),
        *("cachetools", "uvicorn", "fastapi"),  # verl imports these without declaring them
        "then TransferQueue==0.1.10",  # for the V1 trainer's worker
    ],
}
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
    later = [pin.split()[1:] for pin in PINS[peer] if pin.startswith("then ")]
    folder = peer_venv(peer, [pin for pin in PINS[peer] if not pin.startswith("then ")])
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
