"""Numbers within a tolerance."""

import re
from fractions import Fraction

from pentagym.core.limits import check_not_negative
from pentagym.core.rollout import Rollout
from pentagym.reward.expected import expected_text, unusable
from pentagym.reward.final_answer import final_answers, offered_by
from pentagym.reward.quantities import plain_number, result_of
from pentagym.reward.scoring import Reward, named

_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]+)\}\{([^{}]+)\}")
_POWER_OF_TEN = re.compile(r" ?(?:\\times|\\cdot|[×x*]) ?10\^\{?([-+]?\d+)\}?")
_UNIT = re.compile(r"(?<=\d) ?(?:\\?%|\^\{?\\circ\}?|°[CF]?|(?!pi$)[A-Za-z]{1,3}(?:/[a-z]{1,3})?)$")


def number_close(*, rel: float = 0.0, abs: float = 0.0) -> Reward:
    """1 if the reply's final number is within `abs` of `task.answer`, or within the share `rel`."""
    check_not_negative(rel=rel, abs=abs)
    return named("number_close", _number_close, relative=float(rel), absolute=float(abs))


def _number_close(rollout: Rollout, relative: float, absolute: float) -> float:
    answers = {_value(text) for text in final_answers(expected_text(rollout.task, "a number"))}
    if len(answers) != 1 or (expected := answers.pop()) is None:
        raise unusable(rollout.task, "a number")
    offers = {_value(text) for text in offered_by(rollout)}
    if len(offers) != 1 or (offered := offers.pop()) is None:
        return 0.0
    # Exact arithmetic, as in floats 1.1 is more than 0.1 away from 1.
    allowed = max(Fraction(str(absolute)), Fraction(str(relative)) * abs(expected))
    return float(abs(offered - expected) <= allowed)


def _value(quantity: str) -> Fraction | None:
    text = _POWER_OF_TEN.sub(r"e\1", _UNIT.sub("", result_of(quantity)))
    if re.search(r"\d ?\\[dt]?frac", text):  # a mixed number, whose digits must not run together
        return None
    top, slash, bottom = _FRACTION.sub(r"\1/\2", text).partition("/")
    numerator, denominator = (
        plain_number(top.strip()),
        plain_number(bottom.strip() if slash else "1"),
    )
    if numerator is None or not denominator:
        return None
    return Fraction(numerator) / Fraction(denominator)
