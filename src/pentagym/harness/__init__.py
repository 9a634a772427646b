"""Stage 2: the code that calls the model."""

from pentagym.harness.episode import Episode
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import tool

__all__ = ["Episode", "ToolLoop", "tool"]
