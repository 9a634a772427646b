"""verifiers, through its own `vf-eval`, in both generations of its API."""

from pathlib import Path
from typing import Any

from bench.common import venv_of
from bench.rollouts.trial import Job, Outcome, read_rows

# Naming a variable of our own keeps it from looking for a key to its makers' service.
KEY_VARIABLE = "ADD3_KEY"


def tool_env(job: Job, *options: str) -> Outcome:
    """The legacy release as it comes, which runs the environment in a worker process."""
    command = [
        _vf_eval("verifiers-legacy"),
        "add3-tool-env",
        "--model=scripted",
        f"--api-base-url={job.base_url}",
        f"--api-key-var={KEY_VARIABLE}",
        f"--num-examples={job.rollouts}",
        "--rollouts-per-example=1",
        f"--max-concurrent={job.concurrency}",
        "--save-results",
        "--output-dir=out",
        "--disable-tui",
        *options,
    ]
    finished = job.run(command, job.env | {KEY_VARIABLE: "none"})
    rows = read_rows(job.folder / "out", "results.jsonl")
    return finished, (None if row.get("error") else row["reward"] for row in rows)


def tool_env_in_process(job: Job) -> Outcome:
    """Whether the worker helps or hurts depends on the cores, so both ways are measured."""
    return tool_env(job, "--disable-env-server")


def taskset(job: Job) -> Outcome:
    command = [
        _vf_eval("verifiers"),
        "add3-taskset",
        *("--model", "scripted"),
        *("--client.base-url", job.base_url),
        *("--client.api-key-var", KEY_VARIABLE),
        *("--env.agent.runtime.type", "subprocess"),
        *("--max-concurrent", str(job.concurrency)),
        *("--output-dir", "out"),
        "--no-push",
        "--no-rich",
    ]
    finished = job.run(command, job.env | {KEY_VARIABLE: "none"})
    return finished, map(_episode_reward, read_rows(job.folder / "out", "traces.jsonl"))


def _episode_reward(episode: dict[str, Any]) -> float | None:
    return episode["traces"][0]["rewards"]["correct"]["score"] if episode["ok"] else None


def _vf_eval(name: str) -> Path:
    return venv_of(name) / "bin" / "vf-eval"
