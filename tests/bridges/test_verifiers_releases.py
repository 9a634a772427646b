"""Which release of verifiers runs a package. compat/ runs the real trials."""

import sys
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import Mock

import pytest

import pentagym as pg
from pentagym.bridges.pipes import Problem
from pentagym.bridges.requirements import requirement
from pentagym.bridges.verifiers import packages, releases, venvs

LEGACY, CURRENT = "def load_environment(): ...\n", '__all__ = ["MyTaskset"]\n'
PASSED, BLIND, RAISED = ("", False), ("does not see the reply", True), ("ValueError: 42", False)


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setenv("PENTAGYM_CACHE", str(tmp_path))

    def package(*requires, code=LEGACY, more="", locked=None):
        project = f'[project]\nname = "quiz"\ndependencies = {list(requires)!r}\n{more}'
        (tmp_path / "pyproject.toml").write_text(project)
        (tmp_path / "quiz.py").write_text(code)
        if locked:
            (tmp_path / "uv.lock").write_text(f'name = "verifiers"\nversion = "{locked}"\n')
        return packages.locate(str(tmp_path))

    return package


def choose(package, *outcomes, chosen=None):
    """The release, when trials end in that order. A text is an error while the package loads."""
    left = list(outcomes)

    def start(release):
        future, outcome = Future(), left.pop(0)
        if isinstance(outcome, str):
            future.set_exception(Problem(outcome))
        else:
            future.set_result(outcome)
        return Mock(running=lambda: Mock(ask=lambda method: future))

    release = releases.choose(package, chosen, {}, start)
    assert not left
    return release


@pytest.mark.parametrize(
    ("wanted", "given", "first"),
    [
        ("verifiers==0.1.5", {}, "0.1.5"),
        ("Verifiers[ta] (>=0.1.8,<0.2)", {}, "0.1.8.post2"),
        ("verifiers>=0.1.5.dev1", {}, "0.1.5.post0"),
        ("verifiers==0.1.9.*", {}, "0.1.9.post3"),
        ("verifiers<0.1.8", {}, "0.1.7.post0"),
        ("verifiers>=0.1.3", {"locked": "0.1.6"}, "0.1.6"),
        ("verifiers>=0.1.8", {"locked": "0.1.6"}, "0.1.8.post2"),
        ("verifiers", {}, "0.3.1"),
        ("verifiers", {"code": LEGACY + 'state.get("responses")'}, "0.1.7.post0"),
        ("verifiers>=0.3", {"code": CURRENT}, "0.4.0"),
    ],
)
def test_the_release_that_it_was_written_for_comes_first(package, wanted, given, first):
    found = releases.candidates(package(wanted, **given))
    assert found[0] == first
    assert all(release in requirement(wanted).specifier for release in found)


@pytest.mark.parametrize(
    ("wanted", "code"),
    [("verifiers==0.1.0", LEGACY), ("verifiers>=0.4", LEGACY), ("verifiers==0.3.1", CURRENT)],
)
def test_a_pin_that_cannot_be_honoured_is_refused(package, wanted, code):
    with pytest.raises(pg.InputError, match=f"asks for {wanted}.*--arg verifiers="):
        releases.candidates(package(wanted, code=code))


@pytest.mark.parametrize("chosen", ["0.4.0", "new", "", "../x"])
def test_a_choice_must_be_a_release_that_can_run_it(package, chosen):
    with pytest.raises(pg.InputError, match="cannot be used"):
        releases.candidates(package("verifiers"), chosen)


def test_the_first_release_that_passes_is_used_and_remembered(package):
    quiz = package("verifiers")
    assert choose(quiz, BLIND, "ImportError: no such name", PASSED) == "0.1.8.post2"
    assert choose(quiz) == "0.1.8.post2"
    assert choose(package("verifiers", code=LEGACY + "x = 1"), PASSED) == "0.3.1"


@pytest.mark.parametrize("error", ["ConnectionError: no route", "KeyError: 'JUDGE_API_KEY'"])
def test_a_missing_download_or_key_does_not_change_the_release(package, error):
    with pytest.raises(pg.InputError, match=error):
        choose(package("verifiers>=0.1.3"), error)


def test_a_key_that_the_trial_lacks_does_not_change_the_release(package):
    with pytest.raises(pg.InputError, match="Set PRIME_API_KEY"):
        choose(package("verifiers>=0.1.8"), ("APIError: Set PRIME_API_KEY", True))


def test_a_reward_that_sees_no_reply_is_refused_unless_the_user_chose_the_release(package, caplog):
    with pytest.raises(pg.InputError, match=r"On verifiers 0\.3\.1: does not see the reply"):
        choose(package("verifiers==0.3.1"), BLIND)
    assert choose(package("verifiers==0.1.5"), BLIND, chosen="0.3.1") == "0.3.1"
    assert "does not see the reply" in caplog.text


def test_an_error_that_the_trials_reply_may_have_caused_refuses_nothing(package):
    assert choose(package("verifiers>=0.1.10"), RAISED, RAISED) == "0.1.10"
    assert choose(package("verifiers>=0.1.10"), RAISED, PASSED) == "0.3.1"


def test_the_release_replaces_the_packages_and_keeps_its_extras(package):
    others = ("verifiers-extras==1", "nltk ; os_name == 'posix'")
    quiz = package("Verifiers[ta] (>=0.1.8,<0.2)", *others)
    assert set(venvs.requirements("9.9", quiz)) == {"verifiers[ta]==9.9", "uv", *others}


def test_the_f_strings_of_a_later_python_ask_for_that_python(tmp_path):
    (tmp_path / "quiz.py").write_text("""f'{"\\n".join(lines)}'""")
    assert packages.Package(tmp_path / "quiz.py").needs_newer_python() == (
        sys.version_info < (3, 12)
    )
    assert not packages.Package(Path(__file__)).needs_newer_python()


def test_a_verifiers_from_a_repository_is_a_pin_too(package):
    quiz = package(wanted := "verifiers @ git+https://me:s3cret@example.com/verifiers@abc")
    (release,) = releases.candidates(quiz)
    assert "s3cret" not in release and venvs.requirements(release, quiz) == ["uv", wanted]
