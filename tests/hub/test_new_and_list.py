import zipfile

import pytest
from hub.packages import StockClerk, serving, write_wheel

from pentagym.core.errors import InputError
from pentagym.hub.catalog import search
from pentagym.hub.scaffold import scaffold


def test_a_new_environment_passes_its_tests_and_can_be_solved(python):
    made = python.json("new", "stock-count")
    assert "3 passed" in python.run("-m", "pytest", made["folder"]).stdout
    with serving(StockClerk) as host:
        summary = python.json("eval", made["module"], "--model=m", f"--base-url=http://{host}/v1")
    assert summary["mean_reward"] == 1


@pytest.mark.parametrize("name", ["", "../up", "Two Words", "9lives", "order-number"])
def test_unusable_names_write_nothing(name, tmp_path):
    with pytest.raises(InputError):
        scaffold(name, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_existing_files_are_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        scaffold("stock", tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    offers, code = ["riddle", "order-number"], "raise SystemExit('it was imported')"
    with zipfile.ZipFile(
        tmp_path / write_wheel(tmp_path, "quiz", offers=offers, code=code)
    ) as wheel:
        wheel.extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def names(*words):
    return [entry.name for entry in search(words).environments]


def test_every_word_must_match_and_nothing_is_imported(installed):
    assert names("RIDDLES.", "quiz") == ["quiz/order-number", "riddle"]
    assert names("riddles", "no-such-word") == []


def test_a_shared_name_is_listed_with_its_package(installed):
    assert names("order-number") == ["pentagym/order-number", "quiz/order-number"]


def test_each_bundled_environment_has_a_description():
    bundled = search(["bundled"]).environments
    assert bundled
    assert all(entry.description for entry in bundled)
