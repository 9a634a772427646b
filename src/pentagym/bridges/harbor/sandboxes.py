"""Make a task's sandbox, and prepare it for each step."""

import asyncio
import posixpath
import shlex
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pentagym.bridges.harbor.tasks import files, images
from pentagym.bridges.harbor.tasks.config import Healthcheck, Options, Unsupported
from pentagym.bridges.harbor.tasks.datasets import check_user
from pentagym.bridges.harbor.tasks.images import Engine, Image
from pentagym.bridges.harbor.tasks.plans import SandboxSpec, Step
from pentagym.core.errors import SandboxFailure
from pentagym.sandbox import Result
from pentagym.sandbox.rooted import Entry, RootedSandbox
from pentagym.system import threads
from pentagym.system.clock import queued

_MEMORY_MB = 2048
_PROCESSES = 512
_SHOWN_CHARACTERS = 1000


@dataclass
class TaskSandbox:
    """A sandbox, with the image and the task folder that it is made from."""

    sandbox: RootedSandbox
    spec: SandboxSpec
    image: Image
    task: Path
    own_tests: list[Entry] = field(default_factory=list)
    """What /tests held before the policy could change it."""

    async def fill(self, hosts: Mapping[str, str]) -> None:
        """Start it with its files, but with no program running."""
        await self.sandbox.start(hosts)
        for source, path in self.image.copies:
            await self._copy(source, path)
        if self.spec.is_uploaded:
            await self.upload(self.spec.folder, self.sandbox.workdir)

    async def start(self) -> None:
        self.own_tests = await self.sandbox.read("/tests")
        if self.image.entrypoint:  # Harbor replaces only the image's command
            line = shlex.join([*self.image.entrypoint, "sh", "-c", "sleep infinity"])
            await self.sandbox.run(f"{line} >/dev/null 2>&1 &")
        await self.wait_until_healthy(self.spec.machine.healthcheck)

    async def prepare(self, step: Step) -> None:
        if step.files is not None:
            await self.upload(step.files, self.sandbox.workdir)
            if (step.files / "setup.sh").is_file():
                seconds = self.spec.machine.build_timeout_sec
                result = await self.sandbox.run("bash ./setup.sh", timeout=seconds)
                if result.exit_code:
                    raise SandboxFailure(f"The setup.sh of step {step.name} {how_it_ended(result)}")
        await self.wait_until_healthy(step.healthcheck)

    async def entries(self, sources: Iterable[Path], *, ignoring: bool) -> list[Entry]:
        found: list[Entry] = []
        for source in sources:
            found += await threads.call(files.entries, source, self.task, ignoring=ignoring)
        return found

    async def upload(self, source: Path, path: str, *, ignoring: bool = False) -> None:
        entries = await self.entries([source], ignoring=ignoring)
        try:
            await self.sandbox.write(path, entries)
        except OSError as error:
            raise SandboxFailure(f"Cannot copy {source} to {path}: {error.strerror}.") from None

    async def _copy(self, source: Path, path: str) -> None:
        """As COPY does: a file goes into a folder that is there, and does not replace it."""
        there = await self.sandbox.run(f"test -d {shlex.quote(path)}")
        into = source.is_file() and not there.exit_code
        await self.upload(source, posixpath.join(path, source.name) if into else path)

    async def wait_until_healthy(self, check: Healthcheck | None) -> None:
        if check is None:
            return
        grace_until, failures = time.monotonic() + check.start_period_sec, 0
        while (
            result := await self.sandbox.run(check.command, timeout=check.timeout_sec)
        ).exit_code:
            starting = time.monotonic() < grace_until
            if not starting and (failures := failures + 1) >= check.retries:
                raise SandboxFailure(f"The task's healthcheck {how_it_ended(result)}")
            await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)


@dataclass(frozen=True)
class SandboxFactory:
    options: Options
    engine: Engine | None
    unread: dict[Path, set[str]] = field(default_factory=dict, compare=False)
    """For each task, the hosts whose clients have refused the proxy's certificate."""

    async def make(self, spec: SandboxSpec, task: Path, network_mode: str) -> TaskSandbox:
        """The sandbox is not started yet, so that an agent's files can still be mounted in it."""
        options, machine = self.options, spec.machine
        with queued():
            image = await threads.call(self._image, spec, task)
        sandbox = RootedSandbox(
            image.root,
            machine.workdir or image.workdir,
            image.variables | options.expand(machine.env),
            network=options.network == "all" and network_mode == "public",
            timeout=options.command_timeout,
            memory_mb=machine.memory_mb or _MEMORY_MB,
            processes=_PROCESSES,
            disk_mb=min(machine.storage_mb or options.disk_mb, options.disk_mb),
        )
        return TaskSandbox(sandbox, spec, image, task)

    def _image(self, spec: SandboxSpec, task: Path) -> Image:
        engine = self.engine if spec.has_image else None
        image = engine.image_of(spec) if engine else images.image_of(spec, task)
        try:
            check_user(image.user, self.options)
        except Unsupported as reason:
            raise SandboxFailure(f"The image of {task.name} is refused: {reason}.") from None
        return image


def how_it_ended(result: Result) -> str:
    """The end of a sentence about a command: its exit status or limit, and its last output."""
    how = (
        f"passed the limit on {result.limit}"
        if result.limit
        else f"ended with status {result.exit_code}"
    )
    return f"{how}: {tail}" if (tail := output_tail(result)) else f"{how}."


def output_tail(result: Result) -> str:
    return (result.stdout + result.stderr).strip()[-_SHOWN_CHARACTERS:]
