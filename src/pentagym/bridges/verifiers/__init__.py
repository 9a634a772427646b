"""verifiers, in both directions: `verifiers:ID`, and `export ENV --format verifiers`."""

import json
from collections.abc import Callable
from typing import Any

from pentagym.environment.environment import Environment


def find(address: str) -> Callable[..., Environment]:
    """A function that takes `held_out`, and the package's own arguments."""

    def make(*, held_out: float | None = None, **arguments: Any) -> Environment:
        from pentagym.bridges.verifiers.environment import environment

        texts = {n: v if isinstance(v, str) else json.dumps(v) for n, v in arguments.items()}
        return environment(address, held_out, dict(sorted(texts.items())))

    return make
