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
        users = _Users(Path(scratch))
        try:
            reward = asyncio.run(_score(job, tests, work, users))
        finally:
            for name in ("reward.json", "reward.txt"):
                shutil.rmtree(logs / name, ignore_errors=True)
                (logs / name).unlink(missing_ok=True)
    (logs / "reward.txt").write_text(f"{reward!r}\n")


async def _score(job: dict[str, Any], tests: Path, work: Path, users: "_Users") -> float:
    from pentagym.sandbox import Sandbox

    backends: dict[Sandbox, _UserBackend] = {}

    async def backend(sandbox: Sandbox) -> _UserBackend:
        if sandbox not in backends:
            backends[sandbox] = users.new_backend()
        return backends[sandbox]

    def on_work_folder(sandbox: Sandbox) -> Sandbox:
        """Give the sandbox the agent's work, in place of its starting files."""
        sandbox.files, backends[sandbox] = {}, users.new_backend(work)
        return sandbox

    # Patched on the class, so that it also holds for any sandbox that the reward makes.
    Sandbox.backend = backend  # type: ignore[assignment,method-assign]
    if "unit_tests" in job:
        return await _or_zero(_unit_tests(on_work_folder(Sandbox()), **job["unit_tests"]))
    from pentagym.bridges.harbor.export import workspaces
    from pentagym.core.task import Task
    from pentagym.environment.loading import load_environment

    address = str(tests / "code" / job["file"]) if "file" in job else job["name"]
    env, task = load_environment(address, **job["arguments"]), Task(**job["task"])
    state = await workspaces.make_state(
        workspaces.exportable_harness(env.harness, env.reward), task
    )
    async with on_work_folder(state.sandbox):
        return await _or_zero(_print_score(workspaces.score_work(env.reward, task, state)))


async def _or_zero(scoring: Awaitable[float]) -> float:
    from pentagym.core.defaults import REWARD_TIMEOUT
    from pentagym.core.errors import PentagymError, is_outage

    try:
        # Stop before Harbor's own limit, at which the trial would have no reward.
        return await asyncio.wait_for(scoring, 0.9 * REWARD_TIMEOUT)
    except (PentagymError, ImportError):  # the task or its image is wrong
        raise
    except Exception as error:
        if is_outage(error):
            raise
        traceback.print_exc()
        return 0.0


async def _print_score(scoring: Awaitable[Any]) -> float:
    score = await scoring
    print(json.dumps({"parts": score.parts, "reasons": score.reasons}, indent=1))
    return float(score.value)


async def _unit_tests(
    workspace: Any,
    source: str,
    files: list[str],
    timeout: float,
    partial_credit: bool,
    max_bytes: int,
) -> float:
    """Score as `pg.reward.unit_tests` does. Its module needs packages that an image may lack."""
    from pentagym.sandbox import Sandbox
    from pentagym.sandbox.hidden_tests import run_hidden_tests

    async with workspace:
        try:
            solution = {path: await workspace.get(path, max_bytes=max_bytes) for path in files}
        except OSError as error:
            print(f"Cannot read {error.filename}: {error.strerror}.")
            return 0.0
    results = await run_hidden_tests(source, solution, timeout, Sandbox)
    failures = {name: reason for name, reason in results.items() if reason}
    print(json.dumps({"tests": len(results), "failed": failures}, indent=1))
    return 1 - len(failures) / len(results) if partial_credit else float(not failures)


class _Users:
    """A container has no sandbox back end, so each sandbox gets its own Unix user and folder."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._ids = itertools.count(_FIRST_USER) if _can_change_user() else None

    def new_backend(self, folder: Path | None = None) -> "_UserBackend":
        folder = folder or Path(tempfile.mkdtemp(dir=self._scratch))
        if self._ids is None:
            return _UserBackend(folder, None)
        user = next(self._ids)
        for path in (folder, *folder.rglob("*")):
            os.chown(path, user, user, follow_symlinks=False)
        return _UserBackend(folder, user)


@dataclass
class _UserBackend:
    folder: Path
    user: int | None
    kind = "own"

    def launch(self, settings: Any) -> Any:
        from pentagym.sandbox.launch import ENVIRONMENT, Launch

        variables = {**ENVIRONMENT, "PATH": os.environ.get("PATH", os.defpath)}
        return Launch(["python3"], variables, folder=str(self.folder), user=self.user)


def _can_change_user() -> bool:
    try:
        subprocess.run(["true"], user=_FIRST_USER, group=_FIRST_USER, extra_groups=[], cwd="/")
    except OSError:
        print("There is no second user here, so the policy's code runs as the verifier does.")
        return False
    return True


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
