"""Text as the fields of a request to a supervisor, and its replies about files."""


def encoded(content: str | bytes) -> bytes:
    if isinstance(content, str):
        return content.encode(errors="replace")
    if not isinstance(content, bytes | bytearray):
        raise TypeError(f"content must be text or bytes, not {type(content).__name__}")
    return content


def without_null(text: str) -> bytes:
    """For what the kernel takes as a C string."""
    if not isinstance(text, str):
        raise TypeError(f"a command or path must be text, not {type(text).__name__}")
    if "\0" in text:
        raise ValueError("a command or path cannot hold a null character")
    return encoded(text)


def file_reply(reply: list[bytes], path: str) -> list[bytes]:
    """The fields after the status. Raises the OSError that arose inside."""
    if reply[0] == b"error":
        raise OSError(int(reply[1]), reply[2].decode(errors="replace"), path)
    return reply[1:]
