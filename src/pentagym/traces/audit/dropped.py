"""The count and the list of what an import dropped."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pentagym.core import jsonio, secrets
from pentagym.runs.masking import mask_secrets
from pentagym.system.files import atomic

NOT_UNDERSTOOD = "not understood"
SKIPPED = "in a row or a call that was skipped"

_FILE = "dropped.jsonl"
_MOST_REASONS = 60


@dataclass
class Dropped:
    """How many items of one kind were dropped for one reason, and where the first is."""

    kind: str
    """One of message, image, reasoning, tool call, tool result and score."""
    reason: str
    count: int
    where: str
    field: str

    def __str__(self) -> str:
        kind = "reasoning text" if self.kind == "reasoning" else self.kind
        place = f"{self.where}, in {self.field}" if self.field else self.where
        plural, more = ("", "") if self.count == 1 else ("s", "; and more")
        return f"{self.count:,} {kind}{plural}: {self.reason}. At {place}{more}."


class Drops:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], Dropped] = {}
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, kind: str, reason: str, where: str, field: str = "") -> None:
        reason, where, field = map(mask_secrets, (reason, where, field))
        line = {"kind": kind, "reason": reason, "where": where, "field": field}
        self._lines.write(secrets.redact(jsonio.dumps(line)) + b"\n")
        full = len(self._counts) >= _MOST_REASONS and (kind, reason) not in self._counts
        if full and reason != NOT_UNDERSTOOD:
            reason = "other reasons"
        self._counts.setdefault((kind, reason), Dropped(kind, reason, 0, where, field)).count += 1

    def counts(self) -> list[Dropped]:
        return sorted(self._counts.values(), key=lambda d: (d.reason != NOT_UNDERSTOOD, -d.count))

    def save(self, folder: Path) -> None:
        if self._counts:
            self._lines.seek(0)
            with atomic(folder / _FILE) as draft, draft.open("wb") as file:
                shutil.copyfileobj(self._lines, file)

    def close(self) -> None:
        self._lines.close()
