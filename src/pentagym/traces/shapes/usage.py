"""Counts of tokens, as each provider and logger spells them."""

from typing import Any

from pentagym.core.rollout import Usage
from pentagym.traces.values import first, number, obj, snake

_PROMPT = ("prompt_tokens", "input_tokens", "prompt_token_count")
_COMPLETION = ("completion_tokens", "output_tokens", "candidates_token_count")
_DETAILS = ("prompt_tokens_details", "input_tokens_details")
_DETAILS_TOO = ("input_token_details", "prompt_token_details")  # LangChain and LangSmith
# Anthropic and Bedrock leave these out of `input_tokens`. All others count them in the prompt.
_READ_APART = ("cache_read_input_tokens",)
_WRITTEN_APART = ("cache_creation_input_tokens", "cache_write_input_tokens")
_READ = ("cached_tokens", "cached_input_tokens", "cached_content_token_count", "cache_read")
_READ_TOO = ("prompt_cache_hit_tokens", "cache_read_tokens")
_WRITTEN = ("cache_write_tokens", "cache_creation_tokens", "cache_creation")


def read_usage(raw: Any) -> Usage | None:
    counts = snake(obj(raw))
    prompt, completion = number(first(counts, *_PROMPT)), first(counts, *_COMPLETION)
    known = counts | snake(obj(first(counts, *_DETAILS, *_DETAILS_TOO)))
    read, written = _count(counts, *_READ_APART), _count(counts, *_WRITTEN_APART)
    if prompt is not None and "prompt_tokens" not in counts and not _count(known, *_READ):
        prompt += read + written
    read = read or _count(known, *_READ, *_READ_TOO)
    return usage(prompt, completion, read, written or _count(known, *_WRITTEN))


def usage(prompt: Any, completion: Any, read: Any = 0, written: Any = 0) -> Usage | None:
    """`read` and `written` are the prompt's cached tokens. Loggers write 0 for what they lack."""
    sent, got = number(prompt), number(completion)
    cached = [max(0, int(number(count) or 0)) for count in (read, written)]
    if sent is None or got is None or min(sent, got) < 0:
        return None
    if sent < sum(cached):  # so this logger counts them apart
        sent += sum(cached)
    return Usage(int(sent), int(got), *cached) if sent else None


def _count(counts: dict[str, Any], *keys: str) -> float:
    return max(0, next(filter(None, (number(counts.get(key)) for key in keys)), 0))
