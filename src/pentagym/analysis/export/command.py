"""Write a run's rollouts to a file or a folder, in one of the export formats."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from pentagym.analysis.export.atif import write_atif
from pentagym.analysis.export.chats import chat_lines, preference_lines
from pentagym.analysis.export.folders import new_folder
from pentagym.analysis.export.selection import HELD_OUT, Selection
from pentagym.analysis.export.tables import write_csv, write_parquet
from pentagym.core.errors import InputError, unknown
from pentagym.runs.curation import check_finished
from pentagym.runs.index import METRICS_FILE, ROLLOUTS_FILE, RUN_FILE, RolloutIndex, read_run
from pentagym.runs.training_side import read_training_side
from pentagym.system.files import atomic, make_folder
from pentagym.system.progress import say

_Writer = Callable[[Selection, Path], int]
"""Returns how many rows it wrote."""

_FORMATS: dict[str, tuple[str, _Writer]] = {
    "chat": ("chat.jsonl", lambda run, path: _write_lines(chat_lines(run), path)),
    "preferences": ("pairs.jsonl", lambda run, path: _write_lines(preference_lines(run), path)),
    "parquet": ("parquet", write_parquet),
    "csv": ("csv", write_csv),
}
_RUN_FILES = (RUN_FILE, ROLLOUTS_FILE, METRICS_FILE, "checkpoints", "model", "media", ".lock")


@dataclass(frozen=True)
class ExportResult:
    rows: int
    rollouts: int
    """How many went into those rows."""
    left_out: dict[str, int]
    """Counts of the other rollouts, by reason."""
    out: str


def export(
    run: str | Path,
    format: Literal["chat", "preferences", "parquet", "csv", "atif"],
    *,
    out: str | Path | None = None,
    min_reward: float | None = None,
    include_held_out: bool = False,
) -> ExportResult:
    """Write a run's rollouts to one file, or for ATIF a folder, which appears once it is complete.

    The arguments are those of `pentagym export`. For training, a `distill` run stands for its logs.
    Raises InputError for bad input, and if no rollout is left to write.
    """
    if format not in (known := [*_FORMATS, "atif"]):
        raise InputError(unknown("format", format, known))
    if min_reward is not None and not (isinstance(min_reward, Real) and math.isfinite(min_reward)):
        raise InputError(f"min_reward must be a finite number, not {min_reward!r}.")
    folder = named = Path(run).expanduser()
    side = read_training_side(folder) if format in ("chat", "preferences") else None
    folder = side.logs if side else folder
    check_finished(folder)
    model = read_run(folder).settings.get("model")
    suffix, write = _FORMATS.get(format) or ("atif", partial(write_atif, model=model))
    path = Path(out or f"{named.resolve().name}.{suffix}").expanduser()
    _prepare(path, is_file=format != "atif")
    whole = new_folder(path) if format == "atif" else atomic(path.resolve())
    with closing(RolloutIndex(folder)) as index, whole as draft:
        selection = Selection(folder, index, min_reward, include_held_out, side)
        rows, left_out = write(selection, draft), dict(selection.left_out.most_common())
        if not rows:
            reasons = "; ".join(f"{count:,} x {reason}" for reason, count in left_out.items())
            advice = " To export held-out tasks, add --include-held-out." * (HELD_OUT in left_out)
            raise InputError(
                f"Nothing to export from {folder}: {reasons or 'it is empty'}.{advice}"
            )
        for reason, count in selection.turns_left_out.items():
            say(f"Replies {reason}, which are not to be learned: {count:,}.")
        return ExportResult(rows, len(index) - sum(left_out.values()), left_out, str(path))


def _prepare(path: Path, *, is_file: bool) -> None:
    try:
        real = path.resolve()
        for part in (real, *real.parents):
            if part.name.casefold() in _RUN_FILES and (part.parent / RUN_FILE).exists():
                raise InputError(f"{path} is one of a run's own files. Use another --out.")
        if is_file and path.exists() and not path.is_file():
            raise InputError(f"--out names a file to write, and {path} is not a plain file.")
        make_folder(real.parent)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _write_lines(lines: Iterable[dict[str, Any]], path: Path) -> int:
    count = 0
    # A lone surrogate is replaced, not escaped: Arrow's reader would refuse the whole file.
    with path.open("w", encoding="utf-8", errors="replace", newline="\n") as stream:
        for line in lines:
            stream.write(json.dumps(line, ensure_ascii=False) + "\n")
            count += 1
    return count
