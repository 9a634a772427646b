"""Several rewards as one."""

import math
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Self

from pentagym.core.description import Description
from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout, Score
from pentagym.reward.group import needs_group
from pentagym.reward.scoring import Reward, check_called, name_of, score, uses_model, uses_sandbox
from pentagym.system import threads


class Rubric:
    """The weighted sum of its parts, or 0 if any gate scores 0 or less.

    `parts` maps reward functions to weights; a plain list weighs each 1. Every part and gate is
    recorded under its function's name. If one of them fails, so does the whole reward.
    """

    def __init__(
        self, parts: Mapping[Reward, float] | Iterable[Reward], *, gates: Iterable[Reward] = ()
    ) -> None:
        if not isinstance(parts, Iterable) or not isinstance(gates, Iterable):
            raise InputError("A Rubric takes lists, as in `Rubric([correct], gates=[has_box])`.")
        weighted = list(parts.items()) if isinstance(parts, Mapping) else [(p, 1.0) for p in parts]
        if not weighted:
            raise InputError("A Rubric needs at least one part.")
        self._parts: dict[str, Reward] = {}
        self._weights = {self._add(part): _weight(part, weight) for part, weight in weighted}
        self._gates = [self._add(gate) for gate in gates]
        self.uses_model = any(map(uses_model, self._parts.values()))

    def __fingerprint__(self) -> Description:
        return Description("Rubric", parts=self._parts, weights=self._weights, gates=self._gates)

    async def __call__(self, rollout: Rollout) -> Score:
        parts: dict[str, float] = {}
        reasons: dict[str, str] = {}
        for name, part in self._parts.items():
            result = await score(part, rollout)
            parts[name] = result.value
            parts |= {f"{name}.{inner}": value for inner, value in result.parts.items()}
            reasons |= {f"{name}.{inner}": text for inner, text in result.reasons.items()}
        if any(parts[gate] <= 0 for gate in self._gates):
            return Score(0.0, parts, reasons)
        return Score(
            math.fsum(w * parts[name] for name, w in self._weights.items()), parts, reasons
        )

    async def close(self) -> None:
        """Called when a run ends."""
        await threads.close(*self._parts.values())

    @property
    def needs_group(self) -> bool:
        return any(map(needs_group, self._parts.values()))

    @property
    def uses_sandbox(self) -> bool:
        return any(map(uses_sandbox, self._parts.values()))

    def named_parts(self) -> dict[str, Reward]:
        """The parts and the gates, by the names that they are recorded under."""
        return dict(self._parts)

    def is_gate(self, name: str) -> bool:
        return name in self._gates

    def with_parts(self, parts: Mapping[str, Reward]) -> Self:
        """A copy with these rewards in place of those of the same names."""
        other: Self = copy(self)
        other._parts = self._parts | dict(parts)
        other.uses_model = any(map(uses_model, other._parts.values()))
        return other

    def _add(self, part: Reward) -> str:
        if not callable(part):
            raise InputError(f"A Rubric maps reward functions to weights; {part!r} is not one.")
        check_called(part)
        name, copies = name_of(part), 1
        while name in self._parts:
            copies += 1
            name = f"{name_of(part)}_{copies}"
        self._parts[name] = part
        return name


def _weight(part: Reward, weight: float) -> float:
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise InputError(f"The weight of {name_of(part)} is {weight!r}, not a finite number.")
    return weight
