"""`export ENV --format harbor`: a Harbor task folder for each task of a sandbox environment."""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pentagym.analysis.checking.player import Player, Probe
from pentagym.analysis.exporting.folders import Names, new_folder
from pentagym.bridges.harbor import workspaces
from pentagym.bridges.harbor.grading_kit import CodeKit, Files, Kit, kit_for
from pentagym.bridges.packaged import Packaged, toml_value
from pentagym.bridges.splits import for_training, splits_of
from pentagym.core import defaults, threads
from pentagym.core.errors import InputError, PentagymError, SandboxFailure
from pentagym.core.limits import Limits
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.core.tracebacks import with_own_frames
from pentagym.environment import Environment
from pentagym.harness.command import prompt_text
from pentagym.loading import load_environment
from pentagym.rollout.collect import own_copy
from pentagym.rollout.event_loop import run_sync, run_workers
from pentagym.rollout.progress import Progress
from pentagym.sandbox import Sandbox
from pentagym.sandbox.container import DEFAULT_IMAGE
from pentagym.sandbox.launch import MB

_AT_ONCE = 4
_CONFIG = """\
schema_version = "1.4"
artifacts = ["/work"]

[metadata]
pentagym_task = {id}

[agent]
timeout_sec = {agent_seconds}

[verifier]
timeout_sec = {verifier_seconds}
environment_mode = "separate"

[environment]
network_mode = "no-network"
"""
_SOLVE = b"""\
#!/bin/sh
set -e
find /work -mindepth 1 -delete
tar -xf /solution/work.tar -C /work --no-same-owner
"""


def write(address: str, arguments: dict[str, str], out: Path | None) -> Packaged:
    if address.startswith("harbor:"):
        raise InputError(f"{address} is in Harbor's format already.")
    env = load_environment(address, **arguments)
    stem = Path(address.rpartition(".py")[0] or address).name
    out = (out or Path(f"{Names().make(stem)}-harbor")).expanduser()
    try:
        workspaces.check_exportable(env.harness, env.reward)
    except InputError as reason:
        raise InputError(f"{address} cannot become Harbor tasks: {reason}") from None
    kit = kit_for(env, address, arguments)
    env = for_training(env)
    # Without held-out tasks, the task folders lie directly in `out`.
    sources = {"" if env.eval_tasks is None else n: tasks for n, tasks in splits_of(env).items()}
    count = sum(source.scan().count for source in sources.values())
    with new_folder(out) as draft:
        names = Names()
        jobs = (
            (task, draft / split / names.make(f"{split or stem}-{task.id}"))
            for split, source in sources.items()
            for task in source
        )
        run_sync(_Exporter(env, kit).write_all(jobs, count))
    folder = shlex.quote(str(out / list(sources)[-1]))
    agent = "oracle" if env.reference else "terminus-2 -m MODEL"
    return Packaged(str(out), count, f"harbor run -p {folder} -a {agent}")


@dataclass
class _Exporter:
    env: Environment
    kit: Kit
    tried: bool = False

    async def write_all(self, jobs: Iterator[tuple[Task, Path]], count: int) -> None:
        async def work(queue: Iterator[tuple[Task, Path]]) -> None:
            for task, folder in queue:
                _save(folder, await self._files(task))
                progress.advance()

        try:
            with Progress("Writing", count, lambda: "tasks") as progress:
                await run_workers(work, jobs, _AT_ONCE)
        finally:
            await threads.close_or_warn(self.env.harness, self.env.reward)

    async def _files(self, task: Task) -> Files:
        own = own_copy(task)  # a workspace may change its task, which is exported as it was
        try:
            state = await workspaces.make_state(self.env.harness, own)
            try:
                files = self._description(task) | self._images(state.sandbox)
                if not self.tried:
                    self.tried = True
                    await self._try_reward(own, state)
            finally:
                await state.sandbox.close()
            tests = self.kit.shared | {"task.json": json.dumps(self.kit.job(task)).encode()}
        except PentagymError:
            raise
        except Exception as error:
            raise InputError(
                f"Task {task.id} cannot be exported: {with_own_frames(error)}"
            ) from None
        files |= {f"tests/{name}": content for name, content in tests.items()}
        return files | await self._solution(task)

    def _description(self, task: Task) -> Files:
        seconds = getattr(getattr(self.env.harness, "_budget", None), "max_seconds", None)
        config = _CONFIG.format(
            id=toml_value(task.id),
            agent_seconds=float(seconds or defaults.ROLLOUT_TIMEOUT),
            verifier_seconds=defaults.REWARD_TIMEOUT,
        )
        prompt = prompt_text(task, vars(self.env.harness)["_system"])
        return {"task.toml": _encoded(config), "instruction.md": _encoded(prompt)}

    def _images(self, sandbox: Sandbox) -> Files:
        default = os.environ.get("PENTAGYM_SANDBOX_IMAGE") or DEFAULT_IMAGE
        image = sandbox._image or default
        files = {f"environment{_placed(p)}": _encoded(text) for p, text in sandbox._files.items()}
        copies = [f"COPY {top} /{top}" for top in sorted({name.split("/")[1] for name in files})]
        files["environment/Dockerfile"] = _dockerfile(image, *copies)
        verifiers = self.kit.image(image, default)
        # Otherwise the verifier gets a fresh copy of the task's own image.
        if self.kit.install or verifiers != image:
            install = [f"RUN {self.kit.install}"] if self.kit.install else []
            files["tests/Dockerfile"] = _dockerfile(verifiers, *install, "COPY . /tests/")
        return files

    async def _try_reward(self, task: Task, state: object) -> None:
        """It is better to hear now, than from every trial, that it needs more than the files."""
        if isinstance(self.kit, CodeKit):
            await workspaces.score_work(self.env.reward, task, state)

    async def _solution(self, task: Task) -> Files:
        """The work folder as the reference leaves it."""
        if self.env.reference is None:
            return {}
        files = {"solution/solve.sh": _SOLVE}
        player = Player(self.env.harness, partial(self._keep_work, files), None, Limits())
        ((_, rollout),) = await player.trial([Probe("reference", task, self.env.reference)])
        if rollout.status.failed:
            raise InputError(f"Task {task.id}, solved by the reference, failed: {rollout.error}")
        return files

    async def _keep_work(self, files: Files, rollout: Rollout) -> float:
        sandbox: Sandbox = rollout.state.sandbox
        result = await sandbox.run("tar --sort=name --mtime=2000-01-01 -cf /tmp/work.tar .")
        if result.exit_code:
            raise SandboxFailure(f"Cannot pack the work folder: {result.stderr.strip()}")
        files["solution/work.tar"] = await sandbox.get("/tmp/work.tar", max_bytes=256 * MB)
        await self._try_reward(rollout.task, rollout.state)
        return 0.0


def _dockerfile(image: str, *lines: str) -> bytes:
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@-]*", image):
        raise InputError(f"{image!r} is not the name of an image.")
    settings = "ENV LANG=C.UTF-8 PYTHONDONTWRITEBYTECODE=1"
    return "\n".join([f"FROM {image}", settings, *lines, "WORKDIR /work", ""]).encode()


def _placed(path: str) -> str:
    whole = posixpath.normpath(posixpath.join("/work", path))
    if not whole.startswith(("/work/", "/tmp/")):
        raise InputError(f"The sandbox's file {path} is outside the work folder.")
    return whole


def _save(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if name in ("tests/test.sh", "solution/solve.sh"):
            path.chmod(0o755)


def _encoded(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
