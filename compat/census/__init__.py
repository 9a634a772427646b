"""Runs a bridge's loader over another framework's catalogue, and counts what loads.

Each framework has a module here with `census(folder: Path) -> Iterator[Entry]`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Outcome = Literal["loads", "lacks", "skipped", "refused"]


@dataclass(frozen=True)
class Entry:
    """What became of one environment. It `lacks` when only a download or a key is missing."""

    name: str
    outcome: Outcome
    reason: str = ""


def summary(entries: Sequence[Entry]) -> str:
    """The total and the count of each outcome, with those that do not load counted by reason."""
    titles = {"loads": "load", "lacks": "lack only a download or a key"}
    titles |= {"skipped": "not tried", "refused": "refused"}
    lines = [f"{len(entries)} in all"]
    for outcome, title in titles.items():
        reasons = Counter(entry.reason for entry in entries if entry.outcome == outcome)
        lines.append(f"{reasons.total()} {title}")
        lines += [f"  {count} {reason}" for reason, count in reasons.most_common() if reason]
    return "\n".join(lines)
