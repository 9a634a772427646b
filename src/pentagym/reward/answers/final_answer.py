"""Find what a worked solution offers as its final answer.

math-verify's own search takes the last number that it can find, which pays for a list of guesses.
This one returns everything that is on offer, so that a reward can demand that all of it is right.
"""

import re
from decimal import Decimal
from itertools import groupby

from pentagym.core.rollout import Rollout
from pentagym.reward.answers.claims import HEDGE, Claim, find_claims
from pentagym.reward.reply import own_text

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(_DIGITS)

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_PLAIN = re.compile(rf"([-+]?(?:{_DIGITS})(?:[eE][-+]?\d{{1,4}})?)(?: ({'|'.join(_SCALES)}))?")
_MATHS_WORDS = {"sin", "cos", "tan", "log", "ln", "exp", "sqrt", "pi", *_SCALES}
_WORD = re.compile(r"[(\"'“]*[^\W\d_]{2,}(?:[-'’/&][^\W\d_]+)*(?:\^\{?[23]\}?)?[)\"'”.,:;!?]*")
_SHORT_WORD = re.compile(r"(?<!\S)(?:a|I|I['’][a-z]+|Q:|A:)(?= [A-Za-z]{2}| \d)")
_UNIT = re.compile(
    r"(?<=[\d}]) ?\\(?:text|mathrm|mbox)\{(?:(?!\bor\b|illion)[^{}\d]){2,}\}(?:\^\{?[23]\}?)?"
)
_TEXT = re.compile(r"\\(?:text|textbf|mathbf|mbox)\{([^{}]*)\}")
_NOISE = re.compile(r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]!]|`|(?<![\w)])\*\*|\*\*(?![\w(])|<<[^<>]*>>")
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad\b|~")
_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|\\,)(?=\d{3}(?!\d))")
# Left together, "1 8" would be read as one number. "1 1/2" is one.
_SEPARATOR = re.compile(r"(?<=\d) (?=[-.]?\d)(?!\d+/\d)|\n")
_NEXT_EQUATION = re.compile(r"(= ?-?[\d.]+)[ /|]+(?=[a-z] ?=)")
_RATE = re.compile(r"(?<=\d)/(?=[a-z]{3,}\b)(?!sqrt|sin|cos|tan|log|exp)")
_MINUS = re.compile(r"−|(?<![\w)])–(?=\d)|(?i:\bnegative |(?:^|(?<=\bis )|(?<== ))minus )(?=\d)")
# In "18 (9 x 2)", the brackets show where the number came from.
_ASIDE = re.compile(r"(?<=\d) \([\d.,]+(?: ?[+*×x] ?[\d.,]+)+\)(?=\.?$)")
_MATHS = re.compile(r"[\d\\^+=<>π∞]|\w ?[-*/] ?\w")

_MAX_LENGTH = 2000
_MAX_OFFERS = 20
_MAX_SENTENCES_BACK = 20
_NEAR_WORDS = 3

_SENTENCE_END = re.compile(r"(?<=[.!?])\s++(?!and\b)|\n")
_EXPLANATION = re.compile(r"(?<!and )\b(?:because|since)\b(?!.{0,300}\bso\b)")
_HEDGE = re.compile(HEDGE)
_LONE_OR = re.compile(r"\n\s{0,8}(?i:or)\s{0,8}\n\s*")
_LIST = re.compile(r";|\d\W{0,6} and \D{0,12}\d|\d (\w+),? (?:and )?[\d.,]+ \1\b")
_ASSIGNMENT = re.compile(r"[A-Za-z] ?= ?-?[\d.]+")
_BULLET = re.compile(r"^(?:[-*•]|\d{1,3}\)) +")
_LISTED_BEFORE = re.compile(rf"({_NUMBER.pattern})[ $]*(?:,? or|,)[ $]*$")
_LISTED_AFTER = re.compile(rf"[\s$,]*(?:and )?(-?(?:{_NUMBER.pattern}))[$.]*(?:$|[\n,])")
_THAN = r"(?i:\b(?:more|greater|larger|bigger|higher|less|fewer|smaller|lower) than)\W{1,8}"
_NEGATION = re.compile(r"(?i:\b(?:no|not|cannot|never|without)\b|n['’]t\b)")


def offered_by(rollout: Rollout) -> list[str]:
    prompt = " ".join(message.content for message in rollout.task.messages)
    return final_answers(own_text(rollout), frozenset(_NUMBER.findall(prompt)))


def final_answers(text: str, given: frozenset[str] = frozenset()) -> list[str]:
    """The answers in `text`, or none if it offers too much. `given` are the question's numbers."""
    text = _LONE_OR.sub(" or ", text)
    claims = [claim for claim in find_claims(text) if _counts(claim, text)]
    offers = _marked(claims, text, given) if claims else _unmarked(text, given)
    offers = list(dict.fromkeys(offers))
    usable = len(offers) <= _MAX_OFFERS and all(0 < len(o) <= _MAX_LENGTH for o in offers)
    return offers if usable else []


def plain_number(text: str) -> Decimal | None:
    """The exact value of text such as -1,250.5, 3e8 or 2 million."""
    match = _PLAIN.fullmatch(text)
    if not match:
        return None
    sign, digits, exponent = Decimal(match[1].replace(",", "")).as_tuple()
    return Decimal((sign, digits, int(exponent) + _SCALES.get(match[2], 0)))


def result_of(quantity: str) -> str:
    """The last link of "x = 9 * 2 = 18". Several equations are left as they are."""
    if re.search(r", |;|[<>!]=|,\D", quantity):
        return quantity
    return _trim(re.split(r"=|≈|\\approx", quantity)[-1])


def _counts(claim: Claim, text: str) -> bool:
    """Headings and prose look like claims too: "#### Step 1", "Answer: let us add 2 and 3"."""
    if claim.kind == "box":
        return True
    found = _quantities(_first_sentence(claim.text))
    if claim.end == len(text) or claim.kind in ("final", "passing"):
        return bool(found)
    opens_with_it = not re.match(r"\W*[A-Za-z]{2}", claim.text)
    return len(found) == 1 and opens_with_it and "=" not in found[0]


def _marked(claims: list[Claim], text: str, given: frozenset[str]) -> list[str]:
    offers = []
    for claim in claims:
        if claim.kind == "box":
            offers += _unless_bounds(_quantities(claim.text), claim.text) or [claim.text]
        else:
            sentence = _first_sentence(claim.text)
            offers += _in_sentence(sentence, given) + _hedges(claim.text[len(sentence) :], given)
    before, after = text[: claims[0].start][-40:], text[claims[-1].end :]
    listed = [_LISTED_BEFORE.search(before), _LISTED_AFTER.match(after)]
    if claims[0].kind != "box":  # "With x = 3, the answer is 6"
        listed[0] = None
    return offers + [match[1] for match in listed if match] + _hedges(after, given)


def _unmarked(text: str, given: frozenset[str]) -> list[str]:
    """The last sentence with a quantity in it, and the one before if the two make a list."""
    sentences = [_BULLET.sub("", s.strip()) for s in _SENTENCE_END.split(text) if s.strip()]
    recent = sentences[-_MAX_SENTENCES_BACK:]
    stated = [s for s in recent if _has_quantity(s, alone=len(sentences) == 1)]
    if not stated or stated[-1].endswith("?"):
        return []
    *earlier, last = stated
    rivals = [s for s in earlier[-2:] if _shape(s) == _shape(last) and _is_unworked(s)]
    if _HEDGE.search(last) or _is_bare(last):
        rivals += [s for s in earlier[-1:] if _HEDGE.search(last) or _is_bare(s)]
    return [offer for s in (*rivals, last) for offer in _in_sentence(s, given)]


def _in_sentence(sentence: str, given: frozenset[str]) -> list[str]:
    return _unless_bounds(_candidates(sentence, given), sentence)


def _unless_bounds(offers: list[str], sentence: str) -> list[str]:
    """An empty offer voids them all: "more than 18" is not 18, though "no more than 18" may be."""
    for offer in offers[:_MAX_OFFERS] if " than" in sentence else ():
        bound = re.search(rf"{_THAN}{re.escape(offer)}(?![.,]?\d)", sentence)
        if bound and not _NEGATION.search(sentence, 0, bound.start()):
            return [""]
    return offers


def _candidates(sentence: str, given: frozenset[str]) -> list[str]:
    found = _quantities(sentence)
    if _HEDGE.search(sentence):
        return found
    conclusion = [q for q in _quantities(_EXPLANATION.split(sentence)[0]) if not q.isalpha()]
    found = conclusion or found
    equations = [index for index, quantity in enumerate(found) if "=" in quantity]
    if equations and not _ASSIGNMENT.fullmatch(found[equations[-1]]):
        found = found[equations[-1] :]  # what comes before a calculation leads up to it
    elif _LIST.search(sentence) or not re.search(r"[A-Za-z]{2}", sentence):
        return found
    # In "He pays $64 for 16 glasses", the 16 of the question is no second answer.
    return [quantity for quantity in found if quantity not in given] or found


def _hedges(text: str, given: frozenset[str]) -> list[str]:
    """What follows "or" and its like, in the text after an answer."""
    rests = [_HEDGE.split(s, maxsplit=1)[1:] for s in _SENTENCE_END.split(text)]
    found = [(q, rest[0]) for rest in rests if rest for q in _quantities(rest[0])]
    return [q for q, rest in found if not q.isalpha() and not _recalls(q, rest, given)]


def _recalls(quantity: str, rest: str, given: frozenset[str]) -> bool:
    """A remark on the question's numbers, as in "unless she drops or eats any of the 16"."""
    numbers = set(_NUMBER.findall(quantity))
    offered = quantity in numbers and len(rest.partition(quantity)[0].split()) <= _NEAR_WORDS
    return bool(numbers) and numbers <= given and not offered


def _has_quantity(sentence: str, alone: bool) -> bool:
    return any(alone or not quantity.isalpha() for quantity in _quantities(sentence))


def _is_unworked(sentence: str) -> bool:
    return "=" not in sentence or bool(_ASSIGNMENT.fullmatch(sentence))


def _is_bare(sentence: str) -> bool:
    found = _quantities(sentence)
    wordless = not re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}|=", sentence)
    return wordless and len(found) == 1 and not _is_working(found[0])


def _is_working(quantity: str) -> bool:
    return plain_number(result_of(quantity)) is None and bool(
        re.search(r"\d ?[-+*×] ?\d", quantity)
    )


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def _shape(sentence: str) -> str:
    return re.sub(r"[\W\d]+", " ", sentence).strip().casefold() or sentence


def _quantities(sentence: str) -> list[str]:
    """The numbers and formulas in it: "So 9 * 2 = $18 a day, not 17" gives "9 * 2 = 18"."""
    text = _NOISE.sub("", _SPACING.sub(" ", _GROUPING.sub(",", sentence)))
    text = _ASIDE.sub("", _MINUS.sub("-", text))
    text = _RATE.sub(" per ", _TEXT.sub(r" \1 ", _UNIT.sub(" ", text)))
    tokens = _SHORT_WORD.sub("word", text).split()
    if len(tokens) == 1 and re.fullmatch(r"[A-Za-z]{1,3}\.?", tokens[0]):
        return [tokens[0].rstrip(".")]
    found = []
    for is_word, run in groupby(range(len(tokens)), lambda index: _is_word(tokens, index)):
        indices = list(run)
        span = _trim(" ".join(tokens[index] for index in indices))
        denied = indices[0] > 0 and tokens[indices[0] - 1].strip("(") in ("not", "isn't")
        if not is_word and not denied and _MATHS.search(span):
            found += _SEPARATOR.split(_NEXT_EQUATION.sub(r"\1\n", span))
    return found


def _is_word(tokens: list[str], index: int) -> bool:
    token = tokens[index]
    if not _WORD.fullmatch(token) or token.rstrip(".,") in _MATHS_WORDS:
        return False
    beside = {*tokens[max(index - 1, 0) : index], *tokens[index + 1 : index + 2]}
    return not (len(token) == 2 and token != "or" and beside & {"+", "-", "="})  # x + ab


def _trim(span: str) -> str:
    span = span.rstrip(" .,;:?\"'”*_").lstrip(" ,;:\"'“*_#•")
    opened = sum(map(span.count, "([")) - sum(map(span.count, ")]"))
    return span.removeprefix("(") if opened > 0 else span.removesuffix(")") if opened else span
