"""The Docker and Podman back end. Both take nearly the same command line."""

import os
import shutil
import sys
from dataclasses import dataclass

from pentagym.sandbox.launch import ENVIRONMENT, WRITABLE, Launch, Settings, error_of

DEFAULT_IMAGE = "python:3.12-slim"

_SUPERVISOR_MB = 64
_MAX_ULIMIT = 32768  # Podman lowers its own limit on processes to pid_max, often this
_ISOLATION = (
    "--rm --interactive --pull=never --network=none --read-only --cap-drop=ALL --user=65534:65534 "
    "--security-opt=no-new-privileges --log-driver=none --hostname=sandbox --workdir=/work"
)
_ENGINE_FLAGS = {
    "docker": ["--init=false"],
    "podman": ["--read-only-tmpfs=false", "--image-volume=ignore", "--http-proxy=false"],
}


@dataclass(frozen=True)
class Container:
    engine: str
    image: str
    kind = "container"

    def problem(self) -> str | None:
        if not shutil.which(self.engine):
            return "not installed"
        error = error_of([self.engine, "image", "inspect", self.image], [])
        return error and f"{error} (with the engine running: {self.engine} pull {self.image})"

    def launch(self, settings: Settings) -> Launch:
        name = f"pentagym-{os.urandom(12).hex()}"
        # Files count as memory here. With room for them, the supervisor normally acts first.
        memory = settings.memory_mb + len(WRITABLE) * settings.disk_mb + _SUPERVISOR_MB
        disk = f"rw,exec,nosuid,nodev,mode=1777,size={settings.disk_mb}m"
        flags = [
            *_ISOLATION.split(),
            *_ENGINE_FLAGS[self.engine],
            *(_own_ulimits() if self.engine == "podman" and sys.platform == "linux" else []),
            f"--name={name}",
            f"--memory={memory}m",
            f"--memory-swap={memory}m",
            f"--pids-limit={settings.processes + 1}",
            *(f"--tmpfs={folder}:{disk}" for folder in WRITABLE),
            *(f"--volume={source}:{target}:ro" for source, target in settings.mounts),
            *(f"--env={key}={value}" for key, value in ENVIRONMENT.items()),
        ]
        return Launch(
            [self.engine, "run", *flags, "--entrypoint=python3", self.image],
            remove=[self.engine, "rm", "--force", name],
        )


def _own_ulimits() -> list[str]:
    """Podman's defaults are higher than ours, and it fails where it may not raise them."""
    limits = {"nofile": os.sysconf("SC_OPEN_MAX"), "nproc": os.sysconf("SC_CHILD_MAX")}
    return [
        f"--ulimit={name}={min(value, _MAX_ULIMIT)}" for name, value in limits.items() if value > 0
    ]
