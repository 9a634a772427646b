"""How a row that another framework holds names its task, which stays with the environment."""

import hashlib

from pentagym.core.task import Task
from pentagym.tasks.fingerprint import task_bytes

KEY = "pentagym_task"


def digest_of(task: Task) -> str:
    """Of the content: an id that is a position would silently name another task after an edit.

    Users' exported files hold these, so a task's digest may never change.
    """
    return hashlib.sha256(task_bytes(task)).hexdigest()[:24]
