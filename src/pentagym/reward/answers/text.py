"""Rewards for a short text answer: an exact match, a normalised one, or a choice's letter."""

import re
import unicodedata

from pentagym.core.rollout import Rollout
from pentagym.reward.answers.claims import HEDGE, Claim, find_claims
from pentagym.reward.answers.values import expected_text, unusable
from pentagym.reward.reply import own_text

_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?![\d,])")
# Punctuation that changes a value: -5, .5, 3.14, 1/2, 10:30 and C#.
_MEANINGFUL = re.compile(r"((?<!\w)[-.](?=\.?\d)|(?<=\d)[.,/:](?=\d)|(?<=\w)#)")
_ARTICLE = re.compile(r"^(?:an?|the) +(?=\w[\w.]*\w)")
_ENDS_IN_HEDGE = re.compile(rf"{HEDGE}\W*$")

_WANTED = "one letter, such as B"
_DECORATION = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\b|\\[()\[\]]|[*_`${}]")
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?[.:]?")
# "I" is a word too, where the sentence runs on from it, and so is an "A" that opens one.
_WORD = r"(?:I|(?<![a-z,] )A) (?!(?:or|and|is|as|because|since|rather|seems)\b)[a-z]"
_LETTER = rf"(?<![\w'’.])(?!{_WORD})([A-Z])(?![\w'’]|\.\w)"
_ANY = re.compile(_LETTER)
_OPENING = re.compile(
    r"\(?([A-Z])(?:[).:](?=\s+(?:\w\w|-?\d))|(?= (?:\(|[-–—] )[A-Z][a-z])"
    r"|(?=,? (?:as(?! well)|because|since)\b)|[).]?\n)"
)
_LABEL = re.compile(r"(?<!\w)([A-Z])(?:\)|[.:] +\w)|^\W{0,4}([A-Z])\W{0,4}$", re.MULTILINE)
_RULED_OUT = re.compile(
    r"\b(?i:not|anything but|rather than) (?:option )?\(?[A-Z]\b\)?"
    r"|\b[A-Z] is (?:wrong|incorrect)\b"
)
_HEDGED = re.compile(rf"{HEDGE}[^\n.]{{0,20}}?{_LETTER}")
_LISTED_BEFORE = re.compile(rf"{_LETTER}\W{{0,4}}(?:or|and|,)\W{{0,4}}$")
_LISTED_AFTER = re.compile(rf"\W{{0,6}}(?:and \W?)?{_LETTER}\W{{0,2}}(?:$|[\n,])")


def exact_match(rollout: Rollout) -> float:
    """1 if the reply is `task.answer`, apart from white space at either end."""
    return float(rollout.reply.strip() == expected_text(rollout.task))


def normalized_match(rollout: Rollout) -> float:
    """1 if the reply, or the answer that it ends by marking, is `task.answer`.

    Case, spacing, punctuation and a leading article do not count.
    """
    expected = _normalize(expected_text(rollout.task))
    if not expected:
        raise unusable(rollout.task, "text with more than punctuation in it")
    reply = own_text(rollout)
    if _normalize(reply) == expected:
        return 1.0
    claims = find_claims(reply)
    if not claims or re.search(r"[^\W_]", reply[claims[-1].end :]):
        return 0.0
    if _ENDS_IN_HEDGE.search(reply[: claims[0].start][-40:]):
        return 0.0
    return float(all(_normalize(_unwrap(claim.text)) == expected for claim in claims))


def multiple_choice(rollout: Rollout) -> float:
    """1 if the reply picks the letter in `task.answer`, and no other."""
    expected = _ALONE.fullmatch(expected_text(rollout.task, _WANTED))
    if not expected:
        raise unusable(rollout.task, _WANTED)
    return float(_picked(own_text(rollout)) == {expected[1].upper()})


def _normalize(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-").strip(" \n*_`\"'")
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _ARTICLE.sub("", text))
    spans = _MEANINGFUL.split(text)
    spans[::2] = ["".join(map(_without_punctuation, span)) for span in spans[::2]]
    return " ".join("".join(spans).split())


def _without_punctuation(character: str) -> str:
    if character in "'’.":  # so that U.S. is US
        return ""
    return " " if character == "`" or unicodedata.category(character)[0] == "P" else character


def _unwrap(text: str) -> str:
    return re.sub(r"\\text(?:bf)?\b", "", text)


def _picked(reply: str) -> set[str]:
    # Here "A:" opens an option, not an answer.
    claims = [claim for claim in find_claims(reply) if claim.kind != "label"]
    picked = {letter for claim in claims for letter in _letters(claim.text)}
    return picked | _beside(claims, reply) if picked else _letters(reply)


def _letters(text: str) -> set[str]:
    text = _RULED_OUT.sub("", _DECORATION.sub("", text)).strip()
    if alone := _ALONE.fullmatch(text):
        return {alone[1].upper()}
    opening = _OPENING.match(text)
    if not opening:
        return set(_ANY.findall(text))
    # The option's own text follows, and "B. Vitamin C" picks only B.
    rest = re.sub(r"^ \(([^()]*)\)", r" \1", text[opening.end() :])
    labels = {first or second for first, second in _LABEL.findall(rest)}
    return {opening[1], *labels, *_HEDGED.findall(rest)}


def _beside(claims: list[Claim], reply: str) -> set[str]:
    """Letters offered next to the marked ones, as in "A or \\boxed{B}"."""
    before = _DECORATION.sub("", reply[: claims[0].start][-20:])
    after = _DECORATION.sub("", reply[claims[-1].end :])
    listed = [_LISTED_BEFORE.search(before), _LISTED_AFTER.match(after)]
    return {match[1] for match in listed if match} | set(_HEDGED.findall(after))
