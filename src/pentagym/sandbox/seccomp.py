"""A filter for the system calls that would get around a bubblewrap sandbox's limits."""

import errno
import struct

MACHINES = ("x86_64", "aarch64")

# Each has a number for each of MACHINES.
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


def compile_filter(machine: str, *, as_root: bool = False) -> bytes:
    """Root expects to give files away, as tar does, and there is no other user to give them to."""
    column = MACHINES.index(machine)
    refuse = _step(_RETURN, _REFUSE)
    steps = [
        _step(_LOAD, _ARCHITECTURE_AT),
        _step(_IF_EQUAL, _ARCHITECTURE[column], skip_if_true=1) + refuse,
        _step(_LOAD, _NUMBER_AT),
        _step(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1) + refuse,
        *(_step(_IF_EQUAL, call[column], skip_if_false=1) + refuse for call in _REFUSED.values()),
        *(
            _step(_IF_EQUAL, call, skip_if_false=1) + _step(_RETURN, _PRETEND)
            for call in (_CHOWN[column] if as_root else ())
        ),
        # Lowering the limits of process 1, the supervisor, would make it crash.
        _step(_IF_EQUAL, _PRLIMIT[column], skip_if_false=3),
        _step(_LOAD, _FIRST_ARGUMENT_AT),
        _step(_IF_EQUAL, 1, skip_if_false=1) + refuse,
        _step(_RETURN, _ALLOW),
    ]
    return b"".join(steps)


def _step(code: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
