"""The marks that loggers leave where they took text out."""

from pentagym.core.messages import Message

CUT = ("litellm_truncated", "<truncated due to size", "...[truncated]", "[TRUNCATED]")
HIDDEN = ("__REDACTED__", "redacted-by-litellm")

TAMPERED = "truncated or redacted by the logger"


def is_tampered(reply: Message) -> bool:
    """Such a reply is not what the agent said, so no model may be taught it or held to it."""
    texts = (reply.content, reply.reasoning, *(call.arguments for call in reply.tool_calls))
    return any(mark in text for mark in (*CUT, *HIDDEN) for text in texts)
