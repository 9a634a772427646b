"""Which Windows code page a file that is not UTF-8 was saved in.

Nearly any bytes decode in any code page, and on a few words a detector takes Italian for Russian.
So Windows-1252 is assumed where it gives plausible words, and any other page must win clearly.
"""

import re
from collections.abc import Iterable

_WESTERN = "cp1252"
_LATIN = (_WESTERN, "cp1250", "cp1254", "cp1257")
_OTHERS = (
    "cp1251",
    "cp1253",
    "cp1255",
    "cp1256",
    "cp874",
    "cp932",
    "gb18030",
    "cp949",
    "cp950",
)
_SAMPLE_BYTES = 50_000

# chardet's scores are not probabilities: a whole Czech sentence gets about 0.1.
_LEAST_SCORE = 0.06
_LEAD = 2.0
_LATIN_LEAD = 1.3  # these pages share most of their letters, so their scores lie closer
_CHARDET_NAMES = {"cp950": "big5hkscs"}

_LETTER = "[À-ÖØ-öø-ÿ]"
_GARBLED = re.compile(
    "[a-z]{2}[À-ÖÙ-ÞŠŒŽŸ]"  # a capital inside a word, as from Mac Roman
    "|[A-Za-z][‚ƒˆ‰]|[a-z][„†‡¤¥£¹³¿¡][a-z]"  # a sign inside a word, as from DOS or Polish
)
_ANOTHER_SCRIPT = re.compile(
    rf"{_LETTER}{{4}}|\b(?!þ){_LETTER}{{2,}}\b|[^\0-\x7f\s]{{6}}|(?:[ƒ‚].){{2}}"
    rf"|[¡-©¬®-´¶-¹¼-¾]{_LETTER}|{_LETTER}[¡-©¬¯-±¶-¹¼-¿]"
)


def detect(lines: Iterable[bytes]) -> str | None:
    """None where the bytes leave it open, or are UTF-8 in part."""
    sample, utf8_share = _sample(lines)
    # A few short lines of Chinese are valid UTF-8 by chance. Accented Latin text never is.
    page = _best_page(sample) if utf8_share < 0.05 else None
    return None if utf8_share and page in _LATIN else page


def _best_page(sample: bytes) -> str | None:
    readings = {page: text for page in _LATIN + _OTHERS if (text := _reading(sample, page))}
    western = _WESTERN in readings and not _ANOTHER_SCRIPT.search(readings[_WESTERN])
    scores = _scores(sample, [page for page in readings if page in _LATIN or not western])
    best = max(scores, key=scores.__getitem__, default=None)
    if best is not None and scores[best] >= _LEAST_SCORE:
        rivals = [score for page, score in scores.items() if readings[page] != readings[best]]
        if scores[best] >= (_LATIN_LEAD if best in _LATIN else _LEAD) * max(rivals, default=0):
            return _WESTERN if readings[best] == readings.get(_WESTERN) else best
        if western and scores[best] >= _LATIN_LEAD * scores.get(_WESTERN, 0):
            western = readings[best] == readings[_WESTERN]
    return _WESTERN if western else None


def _reading(sample: bytes, page: str) -> str | None:
    try:
        text = sample.decode(page)
    except UnicodeDecodeError:
        return None
    return None if _GARBLED.search(text) else text


def _scores(sample: bytes, pages: list[str]) -> dict[str, float]:
    import chardet  # slow to import, and most files never need it

    # Another script comes in whole words. Lone accents are Latin, whatever the detector says.
    if not re.search(rb"[\x80-\xff].?[\x80-\xff].?[\x80-\xff]", sample):
        pages = [page for page in pages if page in _LATIN]
    if not pages:
        return {}
    names = {_CHARDET_NAMES.get(page, page): page for page in pages}
    found = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=names, compat_names=False
    )
    return {names[name]: f["confidence"] for f in found if (name := f["encoding"] or "") in names}


def _sample(lines: Iterable[bytes]) -> tuple[bytes, float]:
    """Some of the lines that are not UTF-8, and the share of non-ASCII lines that are."""
    sample, utf8, total = bytearray(), 0, 0
    for line in lines:
        if line.isascii():
            continue
        total += 1
        try:
            line.decode()
            utf8 += 1
        except UnicodeDecodeError:
            if len(sample) < _SAMPLE_BYTES:
                sample += line
    return bytes(sample), utf8 / max(total, 1)
