"""math-verify, as a worker process calls it. The worker's limits replace its timeouts."""

import logging
import re
from typing import Any

import sympy  # type: ignore[import-untyped]
from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are off

_NAMES = re.compile(r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp|pi)(?![A-Za-z])")
_LONG_EXPONENT = re.compile(r"\^(-?\d+)(?![\d.])")


def is_comparable(expected: str) -> bool:
    parsed = _parse(expected)
    _verify(parsed, _parse("1"))
    return any(not isinstance(form, str) for form in parsed)


def equal(expected: str, offers: list[str]) -> bool:
    gold = _parse(expected)
    if len(offers) > 1 and gold and isinstance(gold[0], sympy.FiniteSet):
        offers = [", ".join(offers)]  # "x = 1 or x = 2" is one answer where there are two roots
    return all(_verify(gold, _parse(offer)) for offer in offers)


def _parse(quantity: str) -> list[Any]:
    """The formula where it can be read, and then its normalised text."""
    boxed = rf"\boxed{{{_as_latex(quantity)}}}"
    return list(
        parse(
            boxed,
            [LatexExtractionConfig(boxed_match_priority=0)],
            "first_match",
            "first_match",
            parsing_timeout=None,
        )
    )


def _verify(gold: list[Any], offer: list[Any]) -> bool:
    return bool(verify(gold, offer, timeout_seconds=None))


def _as_latex(text: str) -> str:
    text = text.replace("**", "^").replace("π", r"\pi ").replace("×", r"\times ")
    text = re.sub(r"(?:(?<!\\)sqrt|√)(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", text)  # a mixed number
    return _LONG_EXPONENT.sub(r"^{\1}", _NAMES.sub(r"\\\1 ", text))
