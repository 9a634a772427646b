"""What passes between host and supervisor: lists of byte strings, each after its length."""

HEADER = 8


def pack(fields: list[bytes]) -> bytes:
    return _sized(b"".join(map(_sized, fields)))


def unpack(body: bytes) -> list[bytes]:
    """The fields of a frame whose own header has been taken off."""
    fields, at = [], 0
    while at < len(body):
        start = at + HEADER
        at = start + size_of(body[at:start])
        fields.append(body[start:at])
    return fields


def size_of(header: bytes) -> int:
    return int.from_bytes(header, "big")


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(HEADER, "big") + data
