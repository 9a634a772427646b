"""An export that is a folder of files."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from pentagym.core.errors import InputError

_MAX_NAME = 60


def check_new(path: Path) -> None:
    """An export overwrites nothing, so `path` must be absent or an empty folder."""
    with _write_errors(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} exists already. Remove it, or give another --out.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose files reach `path` only once all are written."""
    check_new(path)
    with _write_errors(path):
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".pentagym-", dir=real.parent))
        try:
            (draft := scratch / "draft").mkdir()
            yield draft
            if real.exists():  # it is kept, as it may be a shell's working folder
                check_new(path)
                for made in list(draft.iterdir()):
                    made.rename(real / made.name)
            else:
                draft.rename(real)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


class Names:
    """Turns any texts into distinct file names, even on a case-insensitive file system."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        # Ids in another script all come to one stem, and counting from 1 for each is quadratic.
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))

    def make(self, text: str) -> str:
        plain = re.sub(r"[^A-Za-z0-9]+", "-", text)[:_MAX_NAME].strip("-") or "task"
        names = (plain if n == 1 else f"{plain}-{n}" for n in self._numbers[plain.lower()])
        name = next(name for name in names if name.lower() not in self._taken)
        self._taken.add(name.lower())
        return name
