"""Imported and recorded conversations come without a task, so one is made from each opening."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from pentagym.core import jsonio
from pentagym.core.messages import Message, text_with_hashes
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.runs.records import RunRecord

KIND = "logs"
"""The kind of a run folder that holds such conversations."""

# Agents tell the model the time, which would make every repeat of a task a new one.
_CLOCK = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?")
_MADE_ID = re.compile(r"[0-9a-f]{16}(?:-\d+)?")


def holds_logs(run: RunRecord) -> bool:
    """Whether a `run.json` is of imported or recorded conversations, rescored or not."""
    settings = run.settings
    return KIND in (run.kind, settings.get("source_kind")) or "logs_checksum" in settings


def logged_task(
    messages: Sequence[Message],
    id: str | None = None,
    answer: Any = None,
    data: Mapping[str, Any] | None = None,
) -> Task:
    """The task that a conversation opens with. Without an `id`, equal openings get equal ones."""
    opening = _opening(messages)
    return Task(opening, answer, id or _opening_id(opening), data or {})


def has_logged_id(task: Task) -> bool:
    """Whether the logs named the task. If not, its id was made from its opening."""
    return task.id != _opening_id(task.messages)


def is_made_id(id: str) -> bool:
    """Whether it has the form of an id made from an opening, even after repeats were renamed."""
    return bool(_MADE_ID.fullmatch(id))


def per_turn_data(rollout: Rollout, key: str) -> list[Any] | None:
    """The list in the task's data under `key`, if it has one entry for each turn."""
    stored = rollout.task.data.get(key)
    return stored if isinstance(stored, list) and len(stored) == len(rollout.turns) else None


def without_clock(text: str) -> str:
    return _CLOCK.sub("", text)


def _opening(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages before the first answer to a user. An earlier greeting is part of them."""
    first_user = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
    answers = (
        at for at in range(first_user + 1, len(messages)) if messages[at].role == "assistant"
    )
    return messages[: next(answers, len(messages))]


def _opening_id(opening: Sequence[Message]) -> str:
    words = [
        (_system_words if m.role == "system" else _words)(text_with_hashes(m)) for m in opening
    ]
    return hashlib.sha256(jsonio.dumps(words)).hexdigest()[:16]


@lru_cache(maxsize=64)
def _system_words(text: str) -> list[str]:
    return _words(without_clock(text))


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).split()
