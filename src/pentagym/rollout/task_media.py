"""Refuse, before any rollout, tasks with media that a local model cannot be shown."""

from collections.abc import Iterable

from pentagym.core.errors import InputError
from pentagym.core.media import Image
from pentagym.core.messages import unsupported_media
from pentagym.core.task import Task
from pentagym.models.protocols import ChatModel
from pentagym.models.templates.renderer import IDS_ONLY
from pentagym.models.token_model import TokenModel


def check_task_media(model: ChatModel, tasks: Iterable[Task], *, on_servers: bool = False) -> None:
    """Only an endpoint itself knows what it takes."""
    if not isinstance(model, TokenModel):
        return
    why = IDS_ONLY if on_servers else model.renderer.images
    for task in tasks:
        if what := unsupported_media(task.messages, () if isinstance(why, str) else ("image",)):
            cause = f": {why}" if what == Image.noun else ""
            raise InputError(f"Task {task.id}: {model.name} cannot take {what}{cause}.")
