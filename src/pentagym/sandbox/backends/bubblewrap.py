"""The bubblewrap back end: Linux namespaces around a read-only view of the host's /usr.

A seccomp filter refuses the system calls that would get around the sandbox's limits.
"""

import errno
import os
import platform
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

from pentagym.sandbox.launch import ENVIRONMENT, MB, WRITABLE, Launch, Settings, error_of

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
NOBODY = 65534
_ISOLATION = (
    "--unshare-all --unshare-user --disable-userns --cap-drop ALL --new-session --die-with-parent "
    "--as-pid-1 --hostname sandbox --clearenv --proc /proc --dev /dev"
)
_BASE = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
# Our own package holds environments' answers, and images often keep the project in /usr/src.
_PRIVATE = (Path(__file__).resolve().parents[2], Path("/usr/src"))
_ETC = {
    "/etc/passwd": b"user:x:1000:1000::/tmp:/bin/sh\n",
    "/etc/group": b"user:x:1000:\n",
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
}

_MACHINES = ("x86_64", "aarch64")

# The seccomp filter. Each system call has a number for each of _MACHINES.
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_PRLIMIT = (302, 261)
_REFUSED = {
    # Memory that belongs to no process, and so would not be counted.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # Namespaces do not hide the user's keyring.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Seldom needed, and a common way into the kernel.
    "bpf": (321, 280),
    "io_uring_setup": (425, 425),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_CHOWN = ((92, 93, 94, 260), (54, 55))
_X32_CALLS = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.ENOSYS  # as an old kernel would, so that programs fall back
_PRETEND = 0x00050000


@dataclass(frozen=True)
class Bubblewrap:
    kind = "bubblewrap"

    def problem(self) -> str | None:
        if not shutil.which("bwrap"):
            return "not installed (on Debian or Ubuntu: apt-get install bubblewrap)"
        if not shutil.which("python3", path=SYSTEM_PATH):
            return "it needs a python3 under /usr (apt-get install python3)"
        if platform.machine() not in _MACHINES:
            return f"it needs one of {', '.join(_MACHINES)}"
        # Before that, all of a user's sandboxes would share one limit on processes.
        if kernel() < (5, 14):
            return "it needs Linux 5.14 or later"
        trial = self.launch(Settings(memory_mb=64, processes=1, disk_mb=1, output_bytes=1))
        try:
            error = error_of([*trial.command, "-V"], trial.descriptors)
        finally:
            for fd in trial.descriptors:
                os.close(fd)
        return error and f"{error} (it needs version 0.8, and user namespaces for ordinary users)"

    def launch(self, settings: Settings) -> Launch:
        return launch(settings, ["--uid", "1000", "--gid", "1000"])


def launch(settings: Settings, more: list[str], *, as_root: bool = False) -> Launch:
    descriptors = [_pipe_with(_seccomp_filter(platform.machine(), as_root=as_root))]
    flags = [*_ISOLATION.split(), "--seccomp", str(descriptors[0]), *base()]
    for path, content in _ETC.items():
        descriptors.append(_pipe_with(content))
        flags += ["--file", str(descriptors[-1]), path]
    for folder in WRITABLE:
        flags += ["--size", str(settings.disk_mb * MB), "--tmpfs", folder]
    for source, target in settings.mounts:
        flags += ["--ro-bind", source, target]
    for name, value in {**ENVIRONMENT, "PATH": SYSTEM_PATH}.items():
        flags += ["--setenv", name, value]
    # Both are memory with no size limit until now.
    flags += [*more, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/work"]
    return Launch([*unprivileged(), _find("bwrap"), *flags, "python3"], {}, descriptors)


def kernel() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", platform.release())[:2])


def unprivileged() -> list[str]:
    """Root is exempt from the limit on processes, and even in a namespace owns the host's files."""
    if os.geteuid() != 0:
        return []
    return [_find("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def base(under: str = "") -> list[str]:
    """The flags that show this machine's programs."""
    flags = []
    for path in map(Path, _BASE):
        if path.is_symlink() and path.parent == Path("/"):
            flags += ["--symlink", str(path.readlink()), f"{under}{path}"]
        else:
            flags += ["--ro-bind-try", str(path), f"{under}{path}"]
    for private in _PRIVATE:
        if private.is_relative_to("/usr") and private.is_dir():
            flags += ["--tmpfs", f"{under}{private}", "--remount-ro", f"{under}{private}"]
    return flags


def shows(path: Path) -> bool:
    """Whether a sandbox with this machine's programs can read it."""
    inside = path.resolve().is_relative_to
    return any(map(inside, _BASE)) and not any(map(inside, _PRIVATE))


def _find(name: str) -> str:
    return shutil.which(name) or name


def _pipe_with(content: bytes) -> int:
    read, write = os.pipe()
    os.write(write, content)
    os.close(write)
    return read


def _seccomp_filter(machine: str, *, as_root: bool = False) -> bytes:
    """With `as_root`, chown pretends to succeed: tar expects it to, but there is only one user."""
    column = _MACHINES.index(machine)
    refuse = _instruction(_RETURN, _REFUSE)
    instructions = [
        _instruction(_LOAD, _ARCHITECTURE_AT),
        _instruction(_IF_EQUAL, _ARCHITECTURE[column], skip_if_true=1) + refuse,
        _instruction(_LOAD, _NUMBER_AT),
        _instruction(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1) + refuse,
        *(
            _instruction(_IF_EQUAL, call[column], skip_if_false=1) + refuse
            for call in _REFUSED.values()
        ),
        *(
            _instruction(_IF_EQUAL, call, skip_if_false=1) + _instruction(_RETURN, _PRETEND)
            for call in (_CHOWN[column] if as_root else ())
        ),
        # Lowering the limits of process 1, the supervisor, would make it crash.
        _instruction(_IF_EQUAL, _PRLIMIT[column], skip_if_false=3),
        _instruction(_LOAD, _FIRST_ARGUMENT_AT),
        _instruction(_IF_EQUAL, 1, skip_if_false=1) + refuse,
        _instruction(_RETURN, _ALLOW),
    ]
    return b"".join(instructions)


def _instruction(code: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
