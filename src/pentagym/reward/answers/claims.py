"""Find the places where a reply says "this is my answer"."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pentagym.core.rollout import Rollout

MAX_REPLY = 1_000_000
"""Characters. A longer reply is not searched, and so holds no answer."""

HEDGE = r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b)"

# A shorter prompt can turn up inside an honest answer by chance.
_SHORTEST_QUOTE = 12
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


def own_words(rollout: Rollout) -> str:
    """The reply without its reasoning block and without copies of the prompt."""
    if len(rollout.reply) > MAX_REPLY:
        return ""
    reply = rollout.reply.rpartition("</think>")[2].partition("<think>")[0].strip()
    shown = rollout.turns[0].inputs if rollout.turns else ()
    for message in (*rollout.task.messages, *shown):
        prompt = message.content.strip()
        quotable = len(prompt) >= _SHORTEST_QUOTE or prompt == reply
        if message.role in ("system", "user") and prompt and quotable:
            reply = reply.replace(prompt, "\n")
    return reply.strip()


def after_reasoning(reply: str) -> str:
    """Without a block that opens the reply. A tag elsewhere may be a quote, or part of code."""
    return reply.partition("</think>")[2].strip() if reply.lstrip().startswith("<think>") else reply


def find_claims(text: str) -> list[Claim]:
    """In order. A passing "the answer is" counts as working if a firmer claim comes later."""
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
