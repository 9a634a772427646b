"""Stage 1: where tasks come from. Nothing is read until the tasks are iterated."""

from pentagym.tasks.files import from_file
from pentagym.tasks.generated import generate
from pentagym.tasks.hub import from_hub
from pentagym.tasks.splits import split

__all__ = ["from_file", "from_hub", "generate", "split"]
