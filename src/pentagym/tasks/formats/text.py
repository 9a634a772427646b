"""For bridges/harbor/config.py, until it calls `read_text` itself."""

import io
from typing import BinaryIO

from pentagym.system.readers import read_text


def open_text(stream: BinaryIO, name: str, encoding: None) -> io.StringIO:
    return io.StringIO(read_text(stream, name))
