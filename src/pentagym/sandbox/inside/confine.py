"""Limits on processes and memory, for a supervisor that is process 1 of its own namespace."""
# ruff: noqa: PTH123, PTH208 (importing pathlib would slow every start)

import ctypes
import os
import resource
import sys

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_INODE_BYTES = 1024  # what the kernel holds for even an empty file


class Confinement:
    def __init__(self, memory: int, reserve: int, processes: int, kind: str) -> None:
        self._memory = memory
        self._reserve = reserve
        self._processes = processes + 1  # the supervisor is one
        self._by_cgroup = kind == "container"
        # There, root is only a name. A real one would fail the check on forks.
        self._called_root = kind in ("rooted", "image")

    def establish(self) -> str:
        """Names what is not enforced here, if anything. Engines may ignore a flag."""
        if os.getpid() != 1 or (os.getuid() == 0 and not self._called_root):
            return "a process namespace with an unprivileged user"
        # Process 1 cannot be killed from inside. This keeps its memory and pipes out of reach too.
        if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
            return "the supervisor's protection"
        if not self._by_cgroup:
            return "" if _forks_are_limited() else "the limit on processes"
        if _cgroup("pids.max", "pids/pids.max") != str(self._processes):
            return "the limit on processes"
        memory = _cgroup("memory.max", "memory/memory.limit_in_bytes")
        return "" if memory.isdigit() and int(memory) < 2**62 else "the limit on memory"

    def apply_to_child(self) -> None:
        _lower(resource.RLIMIT_DATA, self._memory + self._reserve)
        _lower(resource.RLIMIT_CORE, 0)
        if not self._by_cgroup:
            _lower(resource.RLIMIT_NPROC, self._processes)

    def others(self) -> list[str]:
        return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]

    def over_memory(self) -> bool:
        """The kernel limits each process. This is the check on their sum."""
        disks = map(os.statvfs, ("/work", "/tmp", "/dev/shm"))
        room = self._memory - _INODE_BYTES * sum(disk.f_files - disk.f_ffree for disk in disks)
        used = {pid: _resident(pid) for pid in self.others()}
        if sum(used.values()) <= room:
            return False
        # That counted a page once for each process sharing it. The exact figure is slow to get.
        return sum(_share(pid, size) for pid, size in used.items()) > room


def adopt_orphans() -> None:
    """With no namespace, this keeps a process that detaches itself within reach, on Linux."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def adopted() -> list[int]:
    """Our children, where /proc lists them."""
    try:
        os.waitpid(-1, os.WNOHANG)  # raises if there are none, which saves the search
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        return []
    us = [str(os.getpid())]
    return [pid for pid in pids if _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2] == us]


def _lower(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def _forks_are_limited() -> bool:
    before = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, before[1]))
    try:
        if os.fork() == 0:
            os._exit(0)
    except BlockingIOError:
        return True
    finally:
        resource.setrlimit(resource.RLIMIT_NPROC, before)
    return False


def _cgroup(version_2: str, version_1: str) -> str:
    return _read(f"/sys/fs/cgroup/{version_2}") or _read(f"/sys/fs/cgroup/{version_1}")


def _resident(pid: str) -> int:
    pages = _read(f"/proc/{pid}/statm").split()
    return int(pages[1]) * resource.getpagesize() if pages else 0


def _share(pid: str, otherwise: int) -> int:
    _, found, rest = _read(f"/proc/{pid}/smaps_rollup").partition("\nPss:")
    return int(rest.split()[0]) * 1024 if found else otherwise


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
