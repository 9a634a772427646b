import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reward.attempts import attempt

from pentagym.reward import exact_match, multiple_choice, normalized_match


def test_exact_match_forgives_only_outer_space():
    scores = [exact_match(attempt(r, "Paris")) for r in (" Paris\n", "paris", "Paris.", "Par is")]
    assert scores == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("**the eiffel  tower.**", "Eiffel Tower"),
        ("Card arrival", "card_arrival"),
        ("It is on the river.\nAnswer: St. Louis", "St Louis"),
        ("The answer is the U.S.", "US"),
        ("<answer>Paris</answer>", "paris"),
        (r"So $\boxed{\text{Paris}}$.".replace("$", ""), "paris"),
        (r"So $\boxed{\text{Paris}}$.", "paris"),
        ("<think>Rome?</think>ＰＡＲＩＳ", "paris"),
        ("1,000", 1000),
        ("a", "A"),
    ],
)
def test_normalized_match_passes(reply, answer):
    assert normalized_match(attempt(reply, answer)) == 1


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Paris or Rome", "Paris"),
        ("Answer: Rome\nAnswer: Paris", "Paris"),
        ("Answer: Paris\nOr Rome.", "Paris"),
        (r"Rome or \boxed{Paris}", "Paris"),
        ("not Paris", "Paris"),
        ("<think>Paris", "Paris"),
        ("-5", 5),
        (".5", 5),
        ("3.14", 314),
        ("1,2", 12),
        ("C#", "C"),
        ("C++", "C"),
        ("A B", "B"),
        ("vitamin", "vitamin A"),
        ("काम", "कम"),
    ],
)
def test_normalized_match_refuses(reply, answer):
    assert normalized_match(attempt(reply, answer)) == 0


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "b)",
        "**(B)**",
        "B. Vitamin C",
        "B) Both A and C",
        "I think it's B.",
        "A good guess is B",
        "It is B, not C.",
        "A is too small and C is too big. The answer is B.",
        "Answer: B\nOption A fails, as does C.",
        "The answer is B because A is too small.",
        r"So $\boxed{\text{B}}$",
        "### Final Answer\n\n**B**",
        "B) 5 N",
        "Answer: B (Vitamin C)",
        "Answer: B - Vitamin C",
        "The answer is B as A is too small.",
        "The answer is B rather than C.",
    ],
)
def test_multiple_choice_reads_one_pick(reply):
    picks = [c for c in "ABCDI" if multiple_choice(attempt(reply, c))]
    assert picks == ["B"]


@pytest.mark.parametrize(
    "reply",
    ["The answer is A as it fits.", "Option A fits best.", "The answer is A rather than B."],
)
def test_the_letter_a_is_not_taken_for_a_word(reply):
    assert [c for c in "ABCDI" if multiple_choice(attempt(reply, c))] == ["A"]


@pytest.mark.parametrize(
    "reply",
    [
        "A or B",
        "Option A fits as well as B.",
        "The answer is B as well as C.",
        "Answer: B (Or C)",
        "Anything but B",
        "It is not option B",
        "B is wrong.",
        "ABCD",
        "A. Paris B. Rome",
        "A: Paris\nB: Rome",
        "The answer is B. Or maybe C.",
        "The answer is A. The answer is B.",
        "The answer is not B",
        r"A or \boxed{B}",
        r"\boxed{B}, C",
        "Answer: B\nC\nD",
        "A cat is what I saw.",
    ],
)
def test_multiple_choice_refuses(reply):
    assert not any(multiple_choice(attempt(reply, c)) for c in "ABCDI")


@given(
    st.lists(st.sampled_from("ABCDE"), min_size=2, unique=True),
    st.sampled_from(["{}", "({})", "{})", "{}.", r"\boxed{{{}}}", "Answer: {}"]),
    st.sampled_from([" ", ", ", "\n", " or ", " and ", "/"]),
)
def test_no_list_of_letters_passes(letters, form, joint):
    reply = joint.join(map(form.format, letters))
    assert not any(multiple_choice(attempt(reply, letter)) for letter in letters)


@given(st.lists(st.text(string.ascii_lowercase, min_size=4, max_size=8), min_size=1, max_size=3))
def test_normalized_match_ignores_dress_but_not_additions(words):
    answer = " ".join(words)
    assert normalized_match(attempt(f'"The {"  ".join(words).upper()}!"', answer)) == 1
    assert normalized_match(attempt(f"{answer}, other", answer)) == 0
