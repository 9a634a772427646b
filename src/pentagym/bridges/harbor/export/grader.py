"""Scores an exported task, in the container of Harbor's verifier. Python 3.11 or later.

The policy's code runs as other users, who can neither read the tests nor write the reward. Work
that crashes the reward gets 0. After an outage no reward is written, which Harbor reports as an
error.
"""

import asyncio
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FIRST_USER = 60_000


@dataclass
class Guests:
    """Stands in for every sandbox's back end, as there is none in a container."""

    scratch: Path
    can_change_user: bool

    def __post_init__(self) -> None:
        self._users = itertools.count(_FIRST_USER)

    def admit(self, folder: Path | None = None) -> "Guest":
        folder = folder or Path(tempfile.mkdtemp(dir=self.scratch))
        if not self.can_change_user:
            return Guest(folder, None)
        user = next(self._users)
        for path in (folder, *folder.rglob("*")):
            os.chown(path, user, user, follow_symlinks=False)
        return Guest(folder, user)


@dataclass
class Guest:
    folder: Path
    user: int | None
    kind = "own"

    def launch(self, settings: Any) -> Any:
        from pentagym.sandbox.launch import ENVIRONMENT, Launch

        variables = {**ENVIRONMENT, "PATH": os.environ.get("PATH", os.defpath)}
        return Launch(["python3"], variables, folder=str(self.folder), user=self.user)


def main(tests: Path, work: Path, logs: Path) -> None:
    job = json.loads((tests / "task.json").read_bytes())
    (tests / "task.json").unlink()
    tests.chmod(0o700)
    logs.chmod(0o755)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        Path(scratch).chmod(0o711)
        sys.path.insert(0, tempfile.mkdtemp(dir=scratch))  # private: it has environments' answers
        with zipfile.ZipFile(tests / "pentagym.zip") as archive:
            archive.extractall(sys.path[0])
        guests = Guests(Path(scratch), _can_change_user())
        try:
            reward = asyncio.run(_score(job, tests, work, guests))
        finally:
            for name in ("reward.json", "reward.txt"):
                shutil.rmtree(logs / name, ignore_errors=True)
                (logs / name).unlink(missing_ok=True)
    (logs / "reward.txt").write_text(f"{reward!r}\n")


async def _score(job: dict[str, Any], tests: Path, work: Path, guests: Guests) -> float:
    from pentagym.sandbox import Sandbox

    async def backend(sandbox: Sandbox) -> Guest:
        if "_guest" not in vars(sandbox):
            vars(sandbox)["_guest"] = guests.admit()
        guest: Guest = vars(sandbox)["_guest"]
        return guest

    def move_in(sandbox: Sandbox) -> Sandbox:
        sandbox.files, vars(sandbox)["_guest"] = {}, guests.admit(work)
        return sandbox

    Sandbox.backend = backend  # type: ignore[assignment,method-assign]
    if "exam" in job:
        return await _or_zero(_unit_tests(move_in(Sandbox()), **job["exam"]))
    from pentagym.bridges.harbor.export import workspaces
    from pentagym.core.task import Task
    from pentagym.environment.loading import load_environment

    address = str(tests / "code" / job["file"]) if "file" in job else job["name"]
    env, task = load_environment(address, **job["arguments"]), Task(**job["task"])
    state = await workspaces.make_state(env.harness, task)
    async with move_in(state.sandbox):
        return await _or_zero(_shown(workspaces.score_work(env.reward, task, state)))


async def _or_zero(scoring: Awaitable[float]) -> float:
    from pentagym.core.defaults import REWARD_TIMEOUT
    from pentagym.core.errors import PentagymError, is_outage

    try:
        # Before Harbor's own limit, at which the trial would have no reward.
        return await asyncio.wait_for(scoring, 0.9 * REWARD_TIMEOUT)
    except (PentagymError, ImportError):  # the task or its image is wrong
        raise
    except Exception as error:
        if is_outage(error):
            raise
        traceback.print_exc()
        return 0.0


async def _shown(scoring: Awaitable[Any]) -> float:
    score = await scoring
    print(json.dumps({"parts": score.parts, "reasons": score.reasons}, indent=1))
    return float(score.value)


async def _unit_tests(
    workspace: Any, source: str, paths: list[str], timeout: float, partial: bool, max_bytes: int
) -> float:
    """As `pg.reward.unit_tests`, which needs packages that an image may lack."""
    from pentagym.sandbox import Sandbox
    from pentagym.sandbox.hidden_tests import run_hidden_tests

    async with workspace:
        try:
            files = {path: await workspace.get(path, max_bytes=max_bytes) for path in paths}
        except OSError as error:
            print(f"Cannot read {error.filename}: {error.strerror}.")
            return 0.0
    results = await run_hidden_tests(source, files, timeout, Sandbox)
    failures = {name: reason for name, reason in results.items() if reason}
    print(json.dumps({"tests": len(results), "failed": failures}, indent=1))
    return 1 - len(failures) / len(results) if partial else float(not failures)


def _can_change_user() -> bool:
    try:
        subprocess.run(["true"], user=_FIRST_USER, group=_FIRST_USER, extra_groups=[], cwd="/")
    except OSError:
        print("There is no second user here, so the policy's code runs as the verifier does.")
        return False
    return True


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
