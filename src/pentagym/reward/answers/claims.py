"""Find the places where a reply says "this is my answer"."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

HEDGE = r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b)"

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{|<answer>")
_BRACE = re.compile(r"\\.|[{}]")
_PHRASE = re.compile(
    r"(?P<label>^[ \t]{0,8}(?:####(?!#)|A:)(?![^\n]{0,12}(?i:answer)))"
    r"|(?i:\b(?P<final>final )?answer[*_]{0,2}(?: ?:|(?P<verb> is\b):?|(?<=final answer)$))",
    re.MULTILINE,
)
# What a heading introduces may start on a later line, after the opening of a formula.
_REST = re.compile(r"(?:[\s:]|\*\*|\$\$|\\\[){0,40}([^\n]*)")


class Claim(NamedTuple):
    kind: Literal["box", "final", "stated", "passing", "label"]
    """`\\boxed{}` or `<answer>`; "final answer"; "Answer:"; "answer is"; `####` or `A:`."""
    text: str
    start: int
    end: int


def find_claims(text: str) -> list[Claim]:
    """Every claim, in order. A passing "the answer is" is dropped if a firmer one comes later."""
    claims = sorted([*_boxes(text), *_phrases(text)], key=lambda claim: claim.start)
    firm = max((c.start for c in claims if c.kind in ("box", "final")), default=0)
    return [c for c in claims if c.kind != "passing" or c.start >= firm]


def _boxes(text: str) -> Iterator[Claim]:
    position = 0
    while opening := _BOX.search(text, position):
        tagged = opening[0] == "<answer>"
        end = text.find("</answer>", opening.end()) if tagged else _closing(text, opening.end())
        if end < 0:
            yield Claim("box", "", opening.start(), len(text))
            return
        inside = text[opening.end() : end]
        if _BOX.search(inside):
            inside = _BOX.sub("{", inside)
            inside = inside.strip().removeprefix("{").removesuffix("}") if tagged else inside
        position = end + len("</answer>" if tagged else "}")
        yield Claim("box", inside.strip(), opening.start(), position)


def _closing(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return -1


def _phrases(text: str) -> Iterator[Claim]:
    found = list(_PHRASE.finditer(text))
    for index, phrase in enumerate(found, 1):
        limit = found[index].start() if index < len(found) else len(text)
        rest = _REST.match(text, phrase.end(), limit)
        if rest and rest[1].strip() and not _BOX.search(rest[1]):
            yield Claim(_kind(phrase), rest[1].strip(), phrase.start(), rest.end())


def _kind(phrase: re.Match[str]) -> Literal["final", "stated", "passing", "label"]:
    if phrase["label"]:
        return "label"
    return "final" if phrase["final"] else "passing" if phrase["verb"] else "stated"
