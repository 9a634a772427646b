"""A branch's stored token ids as text, with the run's tokenizer if this machine has it."""

import math
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from pentagym.core.rollout import Tokens
from pentagym.viewer.folders import Run

_FILE = "tokenizer.json"
_SHADES = [math.log(chance) for chance in (0.1, 0.5, 0.9)]


class Token(NamedTuple):
    id: int
    text: str
    logprob: float | None = None

    @property
    def chance(self) -> float:
        return math.exp(min(0.0, self.logprob or 0.0))

    @property
    def is_break(self) -> bool:
        return self.text.startswith("\n")

    @property
    def shade(self) -> int:
        """From 0 for the least likely."""
        return bisect(_SHADES, self.logprob or 0.0)


class TurnTokens(NamedTuple):
    prompt: list[Token]
    sampled: list[Token]
    version: int

    @property
    def least_likely(self) -> list[Token]:
        unsure = (token for token in self.sampled if token.shade < len(_SHADES))
        return sorted(unsure, key=lambda token: token.chance)[:5]


def find_tokenizer(run: Run) -> Any:
    """None if there is none. Nothing is downloaded, and no code of the model's is run."""
    with suppress(ImportError, OSError, ValueError):
        for path in _places(run):
            if path.is_file():
                return _load(str(path), path.stat().st_mtime_ns)
    return None


def spell(tokens: Tokens, tokenizer: Any) -> TurnTokens:
    texts = _texts(tokens.prompt_ids + tokens.sampled_ids, tokenizer)
    prompt = list(map(Token, tokens.prompt_ids, texts))
    logprobs = chain(tokens.logprobs, repeat(None))  # some servers give none
    sampled = list(map(Token, tokens.sampled_ids, texts, logprobs))
    return TurnTokens(prompt, sampled, tokens.policy_version)


def _places(run: Run) -> Iterator[Path]:
    if own := run.file(f"model/{_FILE}"):
        yield own
    name = str(run.settings.get("model"))
    yield Path(name, _FILE)

    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, _FILE), str):
        yield Path(cached)


@lru_cache(maxsize=4)
def _load(path: str, _: int) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_file(path)
    except Exception:  # it raises no narrower kind
        return None


def _texts(ids: list[int], tokenizer: Any) -> Iterator[str]:
    """A token that holds the start of a character has no text, and the one that ends it has it."""
    if tokenizer is None:
        yield from (f"{id_} " for id_ in ids)
        return
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    for id_ in ids:
        try:
            yield stream.step(tokenizer, id_) or ""
        except Exception:  # as when a later token changes how an earlier one is spelt
            stream = DecodeStream(skip_special_tokens=False)
            yield f"[{id_}]"
