"""For bridges/harbor/config.py, until it calls `read_text` itself."""

from pentagym.system.readers import MAX_CHARACTERS, TOO_LONG

__all__ = ["MAX_CHARACTERS", "TOO_LONG"]
