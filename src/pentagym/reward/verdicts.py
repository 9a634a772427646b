"""The form in which a judge gives its verdicts, and how they are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pentagym.reward.claims import after_reasoning


@dataclass(frozen=True)
class Scale:
    wording: str
    values: Mapping[str, float]


YES_OR_NO = Scale("yes or no", {"yes": 1.0, "no": 0.0})
OUT_OF_TEN = Scale("a whole number from 0 to 10", {str(n): n / 10 for n in range(11)})


@dataclass(frozen=True)
class Form:
    """Only lines with `key` are verdicts. The judged text cannot hold it, even when quoted."""

    key: str
    count: int
    scale: Scale

    def instructions(self) -> str:
        lines = [
            f"VERDICT {self.key} {n}: <{self.scale.wording}>" for n in range(1, self.count + 1)
        ]
        opening = "Give your reasons briefly. Then end with exactly this, filled in:"
        return "\n".join([opening, *lines])

    def read(self, reply: str) -> list[float] | None:
        """None unless every item has one verdict, on the scale."""
        found: dict[int, set[float | None]] = {}
        for number, text in self._line().findall(after_reasoning(reply)):
            word = text.strip(" \t\r*_`<>.\"'").casefold()
            if word != self.scale.wording:  # the blank form, copied out
                found.setdefault(int(number), set()).add(self.scale.values.get(word))
        if sorted(found) != list(range(1, self.count + 1)):
            return None
        verdicts = [found[n].pop() if len(found[n]) == 1 else None for n in sorted(found)]
        return None if None in verdicts else [value for value in verdicts if value is not None]

    def reasons(self, reply: str) -> str:
        return self._line().sub("", after_reasoning(reply)).strip()

    def _line(self) -> re.Pattern[str]:
        line = rf"^[ \t*_`#-]{{0,8}}VERDICT {self.key} (\d{{1,4}})[*_]{{0,2}}:(.*)$"
        return re.compile(line, re.MULTILINE | re.IGNORECASE)
