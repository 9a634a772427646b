"""The lines that the benchmark prints."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    measured: str
    target: str = ""
    met: bool = True

    def __str__(self) -> str:
        verdict = "MISSED" if not self.met else "met" if self.target else ""
        return _columns(self.name, self.measured, self.target, verdict)


def _columns(name: str, measured: str, target: str, verdict: str) -> str:
    return f"{name:<41} {measured:<29} {target:<20} {verdict}".rstrip()


HEADER = _columns("", "measured", "target", "")


def report(title: str, rows: Iterable[Row]) -> int:
    """Print each row as it is measured. Returns the exit status: 1 if a target was missed."""
    print(title, HEADER, sep="\n", flush=True)
    met = True
    for row in rows:
        print(row, flush=True)
        met &= row.met
    return int(not met)
