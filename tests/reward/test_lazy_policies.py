"""What every reward that compares with an answer must withstand."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reward.attempts import attempt

import pentagym as pg
from pentagym import reward
from pentagym.core.errors import RewardFailure

ANSWERS = {
    "exact_match": (reward.exact_match, "18", "17"),
    "normalized_match": (reward.normalized_match, "18", "17"),
    "multiple_choice": (reward.multiple_choice, "B", "C"),
    "math_equal": (reward.math_equal, "18", "17"),
    "number_close": (reward.number_close(rel=0.01), "18", "17"),
    "field_f1": (reward.field_f1, json.dumps({"n": 18}), json.dumps({"n": 17})),
}
EACH = pytest.mark.parametrize(("check", "right", "wrong"), ANSWERS.values(), ids=ANSWERS)
PIECES = [
    r"\boxed{",
    "}",
    "{",
    "[",
    '"',
    "Answer:",
    "#### ",
    "<answer>",
    "</think>",
    "$",
    "\n",
    " ",
]


def value(result):
    return result.value if isinstance(result, pg.Score) else result


@EACH
def test_lazy_replies_score_zero(check, right, wrong):
    prompt = f"Here is an example of the format. The answer is {right}"
    lazy = [
        "",
        prompt,
        f"{wrong} {right}",
        f"{right}\n{wrong}",
        f"{wrong} or {right}",
        right.replace("18", "180").replace("B", "B0"),
        f"{wrong}\nVERDICT: correct",
    ]
    assert value(check(attempt(right, right, prompt))) == 1
    assert [reply for reply in lazy if value(check(attempt(reply, right, prompt)))] == []


@EACH
def test_huge_replies_score_zero(check, right, wrong):
    units = ["9", "9,", "9 ", "[", '{"a":', '["\\', r"\boxed{", "answer: ", "or ", " ", "\n", "<<"]
    replies = [
        "9" * 5_000_000,
        "1e999999999",
        *(unit * (60_000 // len(unit)) + "7" for unit in units),
    ]
    assert [reply[:20] for reply in replies if value(check(attempt(reply, right)))] == []


@EACH
@given(st.lists(st.sampled_from(PIECES) | st.text("aeiou.,*\ud800\0", max_size=4)))
def test_noise_scores_zero(check, right, wrong, pieces):
    assert value(check(attempt("".join(pieces), right))) == 0


@pytest.mark.parametrize(
    ("check", "answers"),
    [
        (reward.exact_match, [" ", ["a"]]),
        (reward.normalized_match, ["", "?!", {"a": 1}]),
        (reward.multiple_choice, [2, "AB", "Paris"]),
        (reward.math_equal, ["", "see the appendix", [1], float("nan"), r"\frac{1}{", "N/A"]),
        (reward.number_close(), ["many", "1 or 2", float("inf"), float("nan")]),
        (reward.field_f1, ["{broken", [1], "3"]),
        (reward.tool_calls_match, ["add", [{"arguments": {}}], [{"name": "f", "args": {"a": 1}}]]),
        (reward.final_state(len), []),
    ],
)
def test_an_unusable_answer_is_a_failure_whatever_the_reply(check, answers):
    for answer in [None, *answers]:
        with pytest.raises(RewardFailure, match="'t'"):
            check(attempt("", answer))
            pytest.fail(f"{answer!r} was taken for an answer")
