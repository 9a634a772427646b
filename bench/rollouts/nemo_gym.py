"""NeMo Gym, by its usual two commands: `gym env start`, then `gym eval run`."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.nemo_gym_peer import Project
from bench.rollouts.processes import free_port, service
from bench.rollouts.programs.add3 import FUNCTION, MAX_TURNS
from bench.rollouts.trial import PROGRAMS, Job, Outcome, read_rows, write_rows

ROWS = "rows.jsonl"


def nemo_gym(job: Job) -> Outcome:
    with add3_servers(job, free_port()) as project:
        collect = [
            *(project.gym, "eval", "run", "--no-serve"),
            *("--agent", "agent"),
            *("--input", ROWS),
            *("--output", "out/rollouts.jsonl"),
            *("--concurrency", str(job.concurrency)),
            f"+head_server.port={project.head_port}",
        ]
        finished = job.run(collect, job.env | project.env())
    return finished, (row["reward"] for row in read_rows(job.folder / "out", "rollouts.jsonl"))


@contextmanager
def add3_servers(job: Job, agent_port: int) -> Iterator[Project]:
    """Gym's own servers for add3, once they are ready, with their data in ROWS."""
    project = Project(job.folder, free_port())
    _lay_out(job, project, agent_port)
    start = [project.gym, "env", "start", "--config", "gym.yaml"]
    with service(start, job.env | project.env(), job.folder / "gym.log") as servers:
        servers.wait_for(project.head_port, "/readyz")
        yield project


def _lay_out(job: Job, project: Project, agent_port: int) -> None:
    """Write the files of a Gym project."""
    server = job.folder / "resources_servers" / "add3"
    server.mkdir(parents=True)
    shutil.copy(PROGRAMS / "add3_resources_server.py", server / "app.py")
    (server / "requirements.txt").touch()
    write_rows(job.folder / ROWS, map(_row, read_rows(job.folder, job.tasks.name)))

    servers = _servers(job, agent_port)
    config = project.settings(f"{kind}/{name}" for _, kind, name, _ in servers)
    for instance, kind, name, settings in servers:
        config[instance] = {kind: {name: {"entrypoint": "app.py", **settings}}}
    (job.folder / "gym.yaml").write_text(json.dumps(config))  # JSON is YAML


def _servers(job: Job, agent_port: int) -> list[tuple[str, str, str, dict[str, Any]]]:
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
        "port": agent_port,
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
