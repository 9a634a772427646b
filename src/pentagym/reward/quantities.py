"""Pick the numbers and formulas out of a sentence."""

import re
from decimal import Decimal
from itertools import groupby

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
NUMBER = re.compile(_DIGITS)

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
_GAP = re.compile(r"(?<=\d) (?=[-.]?\d)(?!\d+/\d)|\n")
_NEXT_EQUATION = re.compile(r"(= ?-?[\d.]+)[ /|]+(?=[a-z] ?=)")
_RATE = re.compile(r"(?<=\d)/(?=[a-z]{3,}\b)(?!sqrt|sin|cos|tan|log|exp)")
_MINUS = re.compile(r"−|(?<![\w)])–(?=\d)|(?i:\bnegative |(?:^|(?<=\bis )|(?<== ))minus )(?=\d)")
# In "18 (9 x 2)", the brackets show where the number came from.
_ASIDE = re.compile(r"(?<=\d) \([\d.,]+(?: ?[+*×x] ?[\d.,]+)+\)(?=\.?$)")
_MATHS = re.compile(r"[\d\\^+=<>π∞]|\w ?[-*/] ?\w")


def quantities(sentence: str) -> list[str]:
    """What is left between the words: "So 9 * 2 = $18 a day, not 17" gives "9 * 2 = 18"."""
    text = _NOISE.sub("", _SPACING.sub(" ", _GROUPING.sub(",", sentence)))
    text = _ASIDE.sub("", _MINUS.sub("-", text))
    text = _RATE.sub(" per ", _TEXT.sub(r" \1 ", _UNIT.sub(" ", text)))
    tokens = _SHORT_WORD.sub("word", text).split()
    if len(tokens) == 1 and re.fullmatch(r"[A-Za-z]{1,3}\.?", tokens[0]):
        return [tokens[0].rstrip(".")]
    found = []
    for is_word, run in groupby(range(len(tokens)), lambda index: _is_word(tokens, index)):
        indices = list(run)
        piece = _trim(" ".join(tokens[index] for index in indices))
        denied = indices[0] > 0 and tokens[indices[0] - 1].strip("(") in ("not", "isn't")
        if not is_word and not denied and _MATHS.search(piece):
            found += _GAP.split(_NEXT_EQUATION.sub(r"\1\n", piece))
    return found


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


def _is_word(tokens: list[str], index: int) -> bool:
    token = tokens[index]
    if not _WORD.fullmatch(token) or token.rstrip(".,") in _MATHS_WORDS:
        return False
    beside = {*tokens[max(index - 1, 0) : index], *tokens[index + 1 : index + 2]}
    return not (len(token) == 2 and token != "or" and beside & {"+", "-", "="})  # x + ab


def _trim(piece: str) -> str:
    piece = piece.rstrip(" .,;:?\"'”*_").lstrip(" ,;:\"'“*_#•")
    opened = sum(map(piece.count, "([")) - sum(map(piece.count, ")]"))
    return piece.removeprefix("(") if opened > 0 else piece.removesuffix(")") if opened else piece
