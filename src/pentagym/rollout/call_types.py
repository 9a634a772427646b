"""The kinds of model call in an agent's logs, such as its router's and its summariser's."""

import hashlib

from pentagym.core import jsonio
from pentagym.core.rollout import Rollout


def call_type(rollout: Rollout, index: int) -> str:
    """A turn's logged span or observation name, or else one for its system prompt and tools."""
    turn, first = rollout.turns[index], rollout.branch(index)[0]
    if turn.name:
        return turn.name
    system = [message.content for message in first.inputs if message.role == "system"]
    key = jsonio.dumps([system, sorted(tool.name for tool in turn.tools)])
    return f"prompt-{hashlib.sha256(key).hexdigest()[:6]}"
