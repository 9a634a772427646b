"""Stage 1: where tasks come from. Nothing is read until the tasks are iterated."""

from pentagym.tasks.loaders import from_file, from_hub, generate
from pentagym.tasks.splits import split

__all__ = ["from_file", "from_hub", "generate", "split"]
