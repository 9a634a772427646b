"""What the wording of a refusal says about a request that the server would take."""

import re

_UNSUPPORTED = re.compile(r"unsupported|not (supported|permitted|allowed)|instead", re.IGNORECASE)
# `max_tokens` is given up only for a server that names its successor, or it would go unenforced.
_OPTIONAL_FIELDS = {"max_tokens": "max_completion_tokens", "reasoning_content": "reasoning_content"}
_CONTEXT_SIZE = re.compile(r"maximum context length (?:is|of) (\d+)")
_PROMPT_SIZE = re.compile(
    r"(?<!least )(?<!bound for )\b(\d+) (?:in the messages|input tokens|tokens from the in)"
)
_BOTH_SIZES = (
    re.compile(r"exceed context limit: (?P<prompt>\d+) \+ \d+ > (?P<context>\d+)"),  # Anthropic
    re.compile(r"must be <= (?P<context>\d+)\. Given: (?P<prompt>\d+) `inputs`"),  # TGI
)
_ALL_AND_OUTPUT = re.compile(r"requested about (\d+) tokens \(.*?(\d+) in the output")  # OpenRouter


def unsupported_fields(refusal: str) -> set[str]:
    """Those that the server refuses and that we can do without."""
    if not _UNSUPPORTED.search(refusal):
        return set()
    return {field for field, sign in _OPTIONAL_FIELDS.items() if sign in refusal}


def room_left(refusal: str) -> int:
    """How many tokens would still fit after the prompt, where the server gave exact counts."""
    for pattern in _BOTH_SIZES:
        if both := pattern.search(refusal):
            return int(both["context"]) - int(both["prompt"])
    if not (context := _CONTEXT_SIZE.search(refusal)):
        return 0
    if asked := _ALL_AND_OUTPUT.search(refusal):
        return int(context[1]) - int(asked[1]) + int(asked[2])
    prompt = _PROMPT_SIZE.search(refusal)
    return int(context[1]) - int(prompt[1]) if prompt else 0
