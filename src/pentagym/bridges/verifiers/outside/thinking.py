"""Give a package the <think> block that its prompt asks for.

Pentagym's own samplers move it out of a reply's text, and a reward for the format would then never
see it. On the way back it is taken out again, so that the gateway knows its own reply.
"""

from typing import Any

from ...pipes import Json


class Thinking:
    """One rollout's. It changes the OpenAI client that it is given."""

    def __init__(self, client: Any) -> None:
        self._asked = False
        self._plain: dict[str, str] = {}
        self._post, client.post, client.thinking = client.post, self._call, self

    def restore(self, response: Any) -> None:
        for choice in getattr(response, "choices", ()) if self._asked else ():
            message, text = choice.message, choice.message.content or ""
            reasoning = getattr(message, "reasoning_content", None)
            if reasoning and text not in self._plain:
                cut_off = choice.finish_reason == "length" and not text
                rest = "" if cut_off else f"\n</think>\n\n{text}"
                message.content = f"<think>\n{reasoning}{rest}"
                self._plain[message.content] = text

    async def _call(self, path: str, *, body: Json, **others: Any) -> Any:
        messages = body.get("messages", [])
        self._asked |= any("<think>" in str(message.get("content")) for message in messages)
        sent = body | {"messages": list(map(self._as_sampled, messages))}
        self.restore(response := await self._post(path, body=sent, **others))
        return response

    def _as_sampled(self, message: Json) -> Json:
        text = message.get("content")
        ours = message["role"] == "assistant" and isinstance(text, str) and text in self._plain
        return message | {"content": self._plain[str(text)]} if ours else message
