"""One run of one contestant, with a fresh server, fresh tasks and a scratch folder."""

import json
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.common import BenchError, Finished, run
from bench.rollouts.processes import free_port, get, service
from bench.rollouts.server import Stats

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE / "programs"
CONCURRENCY = 64
REQUESTS_PER_ROLLOUT = 3
TIMEOUT = 1200

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Job:
    """What a contestant is given."""

    folder: Path
    base_url: str
    rollouts: int
    concurrency: int

    @property
    def tasks(self) -> Path:
        return self.folder / "tasks.jsonl"

    @property
    def env(self) -> dict[str, str]:
        return clean_env(self.folder) | {"ADD3_TASKS": str(self.tasks)}

    def run(self, command: Sequence[str | Path], env: dict[str, str] | None = None) -> Finished:
        return run(command, timeout=TIMEOUT, env=env or self.env, cwd=self.folder)


# The measurements of its command, and the rewards in the file it saved (None for a failure).
Outcome = tuple[Finished, Iterable[float | None]]
Contestant = Callable[[Job], Outcome]


@dataclass(frozen=True)
class Trial:
    rollouts: int
    scored: int
    mean_reward: float
    command: Finished
    server: Stats

    @property
    def rate(self) -> float:
        """By the server's clock, so that nobody's start-up or final report counts."""
        return self.rollouts / (self.server.last - self.server.first)

    @property
    def perfect(self) -> bool:
        return self.scored == self.rollouts and self.mean_reward == 1.0

    def verified(self) -> "Trial":
        """Itself, if it did all the work: a figure for part of it would mean nothing."""
        if self.perfect and self.server.requests == REQUESTS_PER_ROLLOUT * self.rollouts:
            return self
        raise BenchError(
            f"It scored {self.scored:,} of {self.rollouts:,} rollouts, with mean reward "
            f"{self.mean_reward:g}, in {self.server.requests:,} requests."
        )


def attempt(
    contestant: Contestant,
    rollouts: int,
    *,
    concurrency: int = CONCURRENCY,
    latency: float = 0.0,
    fault_rate: float = 0.0,
) -> Trial:
    port = free_port()
    options = [f"--port={port}", f"--latency={latency}", f"--fault-rate={fault_rate}"]
    with tempfile.TemporaryDirectory(prefix="add3-") as folder:
        job = Job(Path(folder), f"http://127.0.0.1:{port}/v1", rollouts, concurrency)
        write_rows(job.tasks, _tasks(rollouts))
        command = [sys.executable, HERE / "server.py", *options]
        with service(command, job.env, job.folder / "model.log") as server:
            server.wait_for(port, "/stats")
            finished, rewards = contestant(job)
            stats = get(port, "/stats")
        if stats is None:
            raise BenchError("The scripted server died.")
        return Trial(rollouts, *_count_and_mean(rewards), finished, Stats(**json.loads(stats)))


def clean_env(home: Path) -> dict[str, str]:
    """No keys, logins or proxies to reach out with, and no setting that turns off bytecode."""
    kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    ours = {"HOME": str(home), "LANG": "C.UTF-8", "PYTHONPATH": str(PROGRAMS)}
    return kept | ours | NO_TELEMETRY


def read_rows(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    """Streamed, like `write_rows`: this process's peak memory is a floor under its children's."""
    for path in folder.rglob(name):
        with path.open(encoding="utf-8") as lines:
            yield from map(json.loads, lines)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _tasks(count: int) -> Iterator[dict[str, str]]:
    draw = random.Random(0)
    for number in range(count):
        a, b, c = draw.choices(range(1, 1000), k=3)
        prompt = f"Add {a}, {b} and {c} with the add tool."
        yield {"id": f"t{number}", "prompt": prompt, "answer": str(a + b + c)}


def _count_and_mean(rewards: Iterable[float | None]) -> tuple[int, float]:
    count, total = 0, 0.0
    for reward in rewards:
        if reward is not None:
            count, total = count + 1, total + reward
    return count, total / max(count, 1)
