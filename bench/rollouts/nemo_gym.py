"""NeMo Gym, by its usual two commands: `gym env start`, then `gym eval run`."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from bench.common import INSTALL_TIMEOUT, PEERS, BenchError, peer_venv, run
from bench.rollouts.processes import free_port, service
from bench.rollouts.programs.add3 import FUNCTION, MAX_TURNS
from bench.rollouts.trial import PROGRAMS, Job, Outcome, read_rows, write_rows

VERSION = "0.7.0"
OLDEST_PYTHON = (3, 13, 14)


def nemo_gym(job: Job) -> Outcome:
    venv = peer_venv(f"nemo-gym-{VERSION}", ["uv", f"nemo-gym=={VERSION}"], _python())
    gym, env, port = venv / "bin" / "gym", _safe_env(job, venv), free_port()
    _lay_out(job, venv, port)
    start = [gym, "env", "start", "--config", "gym.yaml"]
    collect = [
        *(gym, "eval", "run", "--no-serve"),
        *("--agent", "agent"),
        *("--input", "rows.jsonl"),
        *("--output", "out/rollouts.jsonl"),
        *("--concurrency", str(job.concurrency)),
        f"+head_server.port={port}",
    ]
    with service(start, env, job.folder / "gym.log") as servers:
        servers.wait_for(port, "/readyz")
        finished = job.run(collect, env)
    return finished, (row["reward"] for row in read_rows(job.folder / "out", "rollouts.jsonl"))


def _safe_env(job: Job, venv: Path) -> dict[str, str]:
    """Gym always starts Ray, which must stay on this machine and apart from any other Ray."""
    # Without this file in HOME, Ray's dashboard asks cloud metadata addresses where it is running.
    (Path(job.env["HOME"]) / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return job.env | {
        "PATH": f"{venv / 'bin'}{os.pathsep}{job.env['PATH']}",
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1
        "RAY_TMPDIR": str(job.folder),
    }


def _lay_out(job: Job, venv: Path, port: int) -> None:
    """Write the files of a Gym project."""
    server = job.folder / "resources_servers" / "add3"
    server.mkdir(parents=True)
    shutil.copy(PROGRAMS / "add3_resources_server.py", server / "app.py")
    (server / "requirements.txt").touch()
    write_rows(job.folder / "rows.jsonl", map(_row, read_rows(job.folder, job.tasks.name)))

    config: dict[str, Any] = {
        "head_server": {"host": "127.0.0.1", "port": port},
        "default_host": "127.0.0.1",
        "skip_venv_if_present": True,
        "uv_venv_dir": str(job.folder / "venvs"),
        "uv_cache_dir": str(job.folder / "uv"),
    }
    for instance, kind, name, settings in _servers(job):
        config[instance] = {kind: {name: {"entrypoint": "app.py", **settings}}}
        # Gym would install itself again for each server. They need nothing more, so they share.
        link = job.folder / "venvs" / kind / name / ".venv"
        link.parent.mkdir(parents=True)
        link.symlink_to(venv)
    (job.folder / "gym.yaml").write_text(json.dumps(config))  # JSON is YAML


def _servers(job: Job) -> list[tuple[str, str, str, dict[str, Any]]]:
    """The instance name, kind, implementation and settings of each. Only the first is ours."""
    model = {
        "base_url": job.base_url,
        "api_key": "none",
        "model": "scripted",
        "return_token_id_information": False,
        "uses_reasoning_parser": False,
    }
    agent = {
        "resources_server": {"type": "resources_servers", "name": "add3"},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "max_steps": MAX_TURNS,
    }
    relay = {"agent_server": {"type": "responses_api_agents", "name": "agent"}}
    return [
        ("add3", "resources_servers", "add3", {"domain": "math"}),
        ("policy_model", "responses_api_models", "vllm_model", model),
        ("agent", "responses_api_agents", "simple_agent", agent),
        ("environment", "environment_servers", "legacy_agent", relay),
    ]


def _row(task: dict[str, Any]) -> dict[str, Any]:
    request = {
        "input": [{"role": "user", "content": task["prompt"]}],
        "tools": [{"type": "function", "strict": True, **FUNCTION}],
    }
    return {"responses_create_params": request, "answer": task["answer"]}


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
