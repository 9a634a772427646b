"""Which logged replies a model may be taught, or held to."""

from pentagym.core.messages import Message
from pentagym.core.rollout import Turn

CUT = ("litellm_truncated", "<truncated due to size", "...[truncated]", "[TRUNCATED]")
HIDDEN = ("__REDACTED__", "redacted-by-litellm")

TAMPERED = "truncated or redacted by the logger"


def is_tampered(reply: Message) -> bool:
    """Such a reply is not what the agent said, so no model may be taught it or held to it."""
    texts = (reply.content, reply.reasoning, *(call.arguments for call in reply.tool_calls))
    return any(mark in text for mark in (*CUT, *HIDDEN) for text in texts)


def objection(turn: Turn) -> str | None:
    if turn.stop != "end":
        return "cut off by a token limit"
    return TAMPERED if is_tampered(turn.reply) else None
