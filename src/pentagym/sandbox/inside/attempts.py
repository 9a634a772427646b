"""Tell whether the tests try to reach an outside address, in a network that they share.

The kernel's count of such attempts includes those of the policy's processes, and there is none in
this machine's network. A seccomp filter, which only the tests have, shows the supervisor each of
their own. It refuses nothing.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import socket
import struct
from contextlib import suppress

from pentagym.sandbox.inside.mounts import libc

# The numbers of seccomp, connect and sendto. The sandbox's own filter checks the architecture.
_CALLS = {"x86_64": (317, 42, 44), "aarch64": (277, 203, 206)}
_SET_FILTER, _NEW_LISTENER = 1, 1 << 3
_LOAD, _IF_EQUAL, _RETURN, _ALLOW, _NOTIFY = 0x20, 0x15, 0x06, 0x7FFF0000, 0x7FC00000
_ADDRESS_SIZE_AT = 16 + 8 * 5  # of sendto
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_DNS_PORT = (53).to_bytes(2, "big")
_NOTICE = struct.Struct("QI4xi12x6Q")


def watch(channel: socket.socket) -> None:
    """Call it in the tests' first process. It sends the descriptor to `answer` on, if it can."""
    seccomp, connect, sendto = _CALLS[os.uname().machine]
    steps = [
        (_LOAD, 0, 0, 0),
        (_IF_EQUAL, 3, 0, connect),
        (_IF_EQUAL, 0, 3, sendto),
        (_LOAD, 0, 0, _ADDRESS_SIZE_AT),
        (_IF_EQUAL, 1, 0, 0),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener = libc.syscall(seccomp, _SET_FILTER, _NEW_LISTENER, program)
    socket.send_fds(channel, [b"ok"], [listener] if listener >= 0 else [])


def answer(listener: int, *, routed: bool) -> bool | None:
    """Let one call go on, and say whether it was to the outside. None once the tests are gone.

    `routed` says that the network is this machine's.
    """
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    events = sum(mask for _, mask in poll.poll(0))
    if not events & select.POLLIN:
        return None if events else False
    try:
        notice = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTICE.size))
    except OSError:  # the caller was interrupted
        return False
    key, pid, call, *arguments = _NOTICE.unpack(notice)
    is_connect = call == _CALLS[os.uname().machine][1]
    outside = True  # unless its memory says otherwise
    with suppress(OSError, ValueError), open(f"/proc/{pid}/mem", "rb", 0) as memory:  # noqa: PTH123
        memory.seek(arguments[1 if is_connect else 4])
        outside = _is_outside(memory.read(24), routed)
    try:
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", key, 0, 0, _CONTINUE))
    except OSError:  # the caller was killed, so the call is never made
        return False
    return outside


def _is_outside(address: bytes, routed: bool) -> bool:
    """Unless `routed`, as the kernel counts: only IPv4, with which a name is looked up here too."""
    family = int.from_bytes(address[:2], "little")
    if routed and family in (socket.AF_INET, socket.AF_INET6) and address[2:4] == _DNS_PORT:
        return True  # this machine's resolver may be on its loopback
    if family == socket.AF_INET6 and address[8:20] == bytes(10) + b"\xff\xff":
        return address[20:21] not in (b"\0", b"\x7f")
    if family == socket.AF_INET6:
        return routed and int.from_bytes(address[8:24], "big") > 1
    return family == socket.AF_INET and address[4:5] not in (b"\0", b"\x7f")
