"""Which column is the prompt, which the answer and which the id."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pentagym.core.suggest import did_you_mean

NEMO_GYM_REQUEST = "responses_create_params"

# The first name of each role wins outright. Two of the others together are ambiguous.
USUAL_NAMES = {
    "prompt": (
        "prompt",
        "question",
        "input",
        "messages",
        "problem",
        "query",
        "instruction",
        "text",
    ),
    "answer": (
        "answer",
        "target",
        "label",
        "solution",
        "ground_truth",
        "expected",
        "expected_answer",
        "expected_output",
        "correct_answer",
        "final_answer",
        "reference",
        "gold",
        "output",
    ),
    "id": ("id", "task_id"),
}


class Layout(NamedTuple):
    """The keys of a row that fill each role."""

    prompt: str
    answer: str | None
    id: str | None


@dataclass(frozen=True, slots=True)
class Columns:
    """The user's choice of columns. None leaves a role to the usual names."""

    prompt: str | None = None
    answer: str | None = None
    id: str | None = None

    def has_prompt(self, names: Iterable[str]) -> bool:
        return bool(self._candidates("prompt", list(names)))

    def count_roles(self, names: Sequence[str]) -> int:
        return sum(bool(self._candidates(role, names)) for role in USUAL_NAMES)

    def pick(self, role: str, names: Sequence[str]) -> str | None:
        found = self._candidates(role, names)
        chosen = getattr(self, role)
        if chosen == "" and not found:  # the user wants no column in this role
            return None
        if len(found) > 1:
            raise ValueError(
                f"more than one column could be the {role}: {_listed(found)}. {_hint(role)}"
            )
        if not found and chosen is not None:
            advice = did_you_mean(chosen, names) or _hint(role)
            raise ValueError(
                f"no column {chosen!r} to use as the {role}; found {_listed(names)}. {advice}"
            )
        return found[0] if found else None

    def _candidates(self, role: str, names: Sequence[str]) -> list[str]:
        chosen = getattr(self, role)
        if chosen is not None:
            return [chosen] if chosen in names else _named(names, [fold(chosen)])
        if role == "prompt" and NEMO_GYM_REQUEST in names:
            return [NEMO_GYM_REQUEST]
        taken = {fold(name) for name in (self.prompt, self.answer) if name is not None}
        usual = [name for name in USUAL_NAMES[role] if name not in taken]
        found = (role in usual and _named(names, [role])) or _named(names, usual)
        if len(found) > 1 and NEMO_GYM_REQUEST in names:
            # Such a row is its verifier's to read, so it is not refused for what its fields mean.
            return [name for name in found if name == "expected_answer"]
        return found


@lru_cache(maxsize=256)
def find_layout(columns: Columns, names: tuple[str, ...]) -> Layout:
    """Raises ValueError where the names leave the choice open."""
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"a row's keys must be text; found {_listed(names)}")
    prompt = columns.pick("prompt", names)
    if prompt is None:
        raise ValueError(f"no prompt column; found {_listed(names)}. {_hint('prompt')}")
    return Layout(prompt, columns.pick("answer", names), columns.pick("id", names))


def fold(name: str) -> str:
    """A column name without its case and spacing: ' Ground Truth' gives 'ground_truth'."""
    return "_".join(re.sub("[\ufeff\u200b]", "", name).lower().split())


def _named(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    squeezed = {_squeeze(name) for name in wanted}
    return [name for name in names if _squeeze(name) in squeezed]


def _squeeze(name: str) -> str:
    return fold(name).replace("_", "").replace("-", "")


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name)[:60] for name in names[:20])
    return (shown + ", ..." if len(names) > 20 else shown) or "no columns"


def _hint(role: str) -> str:
    return f"Choose with --column {role}=NAME, or {role}='NAME' in from_file or from_hub."
