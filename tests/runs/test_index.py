"""The one scanner of rollouts.jsonl."""

import json

import pytest

from pentagym.core.errors import InputError
from pentagym.runs.index import Damaged, Scanner


def located(line):
    return json.loads(line.data), line.start, line.number


def test_a_scan_stops_before_a_torn_line_and_another_continues_there(tmp_path):
    path = tmp_path / "rollouts.jsonl"
    path.write_bytes(b"[1]\n\n{oops\n[2")
    with path.open("rb") as file:
        first = Scanner(file)
        sound, damaged = first.scan(located)
        assert sound == ([1], 0, 1) and isinstance(damaged, Damaged) and damaged.number == 3
        with path.open("ab") as writer:
            writer.write(b"]\n[3]")
        rest = Scanner(file, first.offset, first.number).scan(located)
        assert list(rest) == [([2], 11, 4), ([3], 15, 5)]


@pytest.mark.parametrize("last", [b"{oops", b"{oops\n"])
def test_a_strict_scan_allows_damage_only_in_the_last_line(tmp_path, last):
    path = tmp_path / "rollouts.jsonl"
    path.write_bytes(b"[1]\n" + last)
    with path.open("rb") as file:
        assert list(Scanner(file).scan_strictly(located)) == [([1], 0, 1)]
        path.write_bytes(b"[1]\n" + last + b"\n[2]\n")
        with pytest.raises(InputError, match=r"rollouts\.jsonl, line 2, is damaged"):
            list(Scanner(file).scan_strictly(located))
