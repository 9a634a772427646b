"""A model that is not the policy, such as a judge's or a simulated user's."""

import threading
from dataclasses import dataclass
from pathlib import Path

from pentagym.core import defaults, threads
from pentagym.core.clock import queued
from pentagym.core.errors import InputError
from pentagym.core.limits import check_count, check_not_negative
from pentagym.models.protocols import ChatModel

# By name, so that their holders share one copy of the weights, and can be pickled.
_local: dict[str, ChatModel] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class SideModel:
    model: str | Path | ChatModel
    """A local model's name is loaded on first use."""
    max_tokens: int
    temperature: float | None

    def __post_init__(self) -> None:
        check_count(max_tokens=self.max_tokens)
        check_not_negative(temperature=self.temperature)
        if not isinstance(self.model, str | Path | ChatModel) or self.model == "":
            raise InputError(
                "A judge or a simulated user is a chat model or a local model's name, not "
                f"{self.model!r}."
            )

    async def opened(self) -> ChatModel:
        if not isinstance(self.model, str | Path):
            return self.model
        with queued():
            return _local.get(str(self.model)) or await threads.call(_open, str(self.model))

    async def close(self) -> None:
        model = self.model
        opened = _local.pop(str(model), None) if isinstance(model, str | Path) else model
        if opened is not None:
            await opened.close()


def _open(name: str) -> ChatModel:
    from pentagym.models.named import open_model  # it imports the HTTP client, which is slow

    with _loading:
        if name not in _local:
            _local[name] = open_model(name, None, None, defaults.CALL_TIMEOUT)
        return _local[name]
