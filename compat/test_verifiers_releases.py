"""Packages with `load_environment` on each kind of release, and what is installed for them."""

import shutil
import subprocess

import pytest
from hub.packages import write_wheel

import pentagym as pg
from compat.verifiers_peers import PROGRAMS, evaluate
from pentagym.bridges.verifiers import packages, venvs


def sayer(messages):
    return messages[0].content.removeprefix("Say ")


def graded(folder, *requires, more=""):
    """Its load_environment is in a submodule."""
    (folder / "graded").mkdir(parents=True)
    (folder / "graded/__init__.py").touch()
    shutil.copyfile(PROGRAMS / "legacy_graded.py", folder / "graded/game.py")
    project = f'[project]\nname = "graded"\nversion = "1"\ndependencies = {list(requires)!r}\n'
    (folder / "pyproject.toml").write_text(project + more)
    return folder


@pytest.mark.parametrize(
    "release",
    [
        *("0.1.2.post1", "0.1.3.post0", "0.1.5", "0.1.7.post0", "0.1.8.post2", "0.1.9.post3"),
        *("0.1.10", "0.1.11", "0.1.14", "0.3.1"),
    ],
)
def test_a_pin_is_honoured_and_an_error_is_no_zero(release, tmp_path, caplog):
    folder = graded(tmp_path, f"verifiers=={release}")
    env = pg.load_environment(f"verifiers:{folder}", reward="either")
    assert f"runs on verifiers {release}." in caplog.text and "failed a trial" not in caplog.text
    ours = evaluate(env, sayer, tmp_path / "run")
    assert [ours[n].reward for n in "012"] == [1, 0, None], ours["0"].error
    assert ours["0"].status == "out_of_turns" and "no such answer" in ours["2"].error


@pytest.mark.parametrize(
    ("wanted", "reward", "release"),
    [("verifiers", "only_dicts", "0.1.7.post0"), ("verifiers>=0.1.10", "only_objects", "0.3.1")],
)
def test_a_release_is_found_whose_reward_sees_the_reply(wanted, reward, release, tmp_path, caplog):
    env = pg.load_environment(f"verifiers:{graded(tmp_path, wanted)}", reward=reward)
    assert f"runs on verifiers {release}." in caplog.text
    assert evaluate(env, sayer, tmp_path / "run")["0"].reward == 1


def test_a_pin_on_which_the_reward_sees_nothing_is_refused_and_can_be_replaced(tmp_path):
    address = f"verifiers:{graded(tmp_path, 'verifiers==0.3.1')}"
    with pytest.raises(pg.InputError, match="only_dicts does not see the reply"):
        pg.load_environment(address)
    env = pg.load_environment(address, verifiers="0.1.5")
    assert evaluate(env, sayer, tmp_path / "run")["0"].reward == 1


def test_images_and_thinking_reach_the_other_side(tmp_path):
    def looker(messages):
        if messages[-1].role != "tool":
            return pg.Message("assistant", "", (pg.ToolCall("1", "look", "{}"),), reasoning="Hm.")
        red = min(messages[-1].images[0].pil().getpixel((0, 0))[0], 15)
        return pg.Message("assistant", str(red), reasoning="Seen.")

    folder = graded(tmp_path, "verifiers==0.3.1", "pillow")
    shutil.copyfile(PROGRAMS / "legacy_pictures.py", folder / "graded/game.py")
    ours = evaluate(pg.load_environment(f"verifiers:{folder}"), looker, tmp_path / "run")
    assert [ours[n].reward for n in "01"] == [1, 0], ours["0"].error
    assert [turn.parent for turn in ours["0"].turns] == [None, 0]


def test_sources_are_read_and_files_are_shared(tmp_path):
    wheel = write_wheel(tmp_path, "wget")  # the index has another of this name
    sources = f'[tool.uv.sources]\nwget.path = "../{wheel}"\nverifiers.path = "../gone"'
    folders = (
        graded(tmp_path / "plain", "verifiers"),
        graded(tmp_path / "sourced", "verifiers>=0.3", "wget", more=sources),
    )
    pythons = [venvs.python_for("0.1.5", packages.locate(str(folder))) for folder in folders]
    plain, sourced = (next(python.parents[1].glob("lib/*/site-packages")) for python in pythons)
    assert (plain / "verifiers/types.py").samefile(sourced / "verifiers/types.py")
    assert wheel in next(sourced.glob("wget-*/direct_url.json")).read_text()
    subprocess.run([pythons[1], "-I", "-c", "import wget"], check=True)
