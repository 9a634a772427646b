"""Stage 1: where tasks come from. Nothing is read until the tasks are iterated.

Start at `loaders`, whose functions each return a `TaskSource` (in `source`). `rows` turns a row of
any format into a `Task`, and `splits` holds tasks out of training.
"""

from pentagym.tasks.loaders import from_file, from_hub, generate
from pentagym.tasks.splits import split

__all__ = ["from_file", "from_hub", "generate", "split"]
