"""The hub in a clean virtual environment that has only the base install, with pip and with uv."""

import os
import shutil
import subprocess
import sys

import pytest
from hub.packages import ENV, Python, StockClerk, commit, git, serving, write_project, write_wheel

from bench.common import ROOT, venv_of


@pytest.fixture(scope="module", params=["pip", "uv"])
def clean(request, tmp_path_factory):
    """The folder of the virtual environment, and the variables to use it with."""
    folder = tmp_path_factory.mktemp(request.param) / "venv"
    if request.param == "pip":
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", ROOT], check=True)
        return folder, {}
    uv = venv_of("uv") / "bin" / "uv"
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, ROOT], check=True)
    return folder, {"PATH": f"{uv.parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def connected(clean, tmp_path):
    folder = shutil.copytree(clean[0], tmp_path / "venv", symlinks=True, copy_function=os.link)
    return Python(folder, tmp_path, dict(clean[1]))


@pytest.fixture
def python(connected, tmp_path):
    connected.use_index(tmp_path / "index")
    return connected


def test_a_repository_is_pinned_and_can_move_to_another_commit(python, tmp_path):
    source = write_project(tmp_path / "source")
    first = commit(source)
    git(source, "tag", "v1")
    second = commit(write_project(source, prompt="second"))

    assert python.json("add", f"{source.as_uri()}@v1", "--yes")["revision"] == first
    assert python.prompt("riddle") == "first"
    python.json("add", source.as_uri(), "--yes")
    assert python.prompt("riddle") == "second"
    (entry,) = python.json("list", "riddle")["environments"]
    assert (entry["source"], entry["revision"]) == (source.as_uri(), second)


def test_a_package_is_pinned_to_the_version_shown(python, tmp_path):
    for version in ("1.0", "2.0", "3.0"):
        code = ENV.format(version)
        write_wheel(tmp_path / "index", "riddle-env", version, ["extra-bit"], ["riddle"], code)
    write_wheel(tmp_path / "index", "extra-bit")

    done = python.pentagym("add", "riddle-env<3", "--yes")
    assert "riddle-env==2.0" in done.stderr
    assert "riddle-env 2.0" in done.stdout
    assert python.prompt("riddle") == "2.0"
    assert python.run("-c", "import extra_bit").returncode == 0


@pytest.mark.parametrize(
    "asks",
    [
        {"requires": ["pentagym"]},
        {"requires": ["pentagym>=99"]},
        {"requires": ["middle"]},
        {"build_requires": ["pentagym"]},
        {"name": "pentagym"},
    ],
    ids=str,
)
def test_a_strangers_pentagym_is_never_installed(python, tmp_path, asks):
    write_wheel(tmp_path / "index", "pentagym", "99")
    write_wheel(tmp_path / "index", "middle", requires=["pentagym>=99"])
    done = python.pentagym("add", write_project(tmp_path / "source", **asks), "--yes")

    assert not list(python.folder.glob("lib/*/site-packages/pentagym.py"))
    if "build_requires" in asks:
        assert not (tmp_path / "ran").exists()
    if asks == {"requires": ["pentagym"]}:
        assert python.prompt("riddle") == "first"
    elif done.returncode:  # uv drops the requirement; pip reports the conflict
        assert "pentagym" in done.stderr.partition("Error:")[2]


def test_new_then_add_from_git_then_list_then_eval(connected, tmp_path):
    source = tmp_path / connected.json("new", "stock-count")["folder"]
    revision = commit(source)
    connected.json("add", source.as_uri(), "--yes")
    shutil.rmtree(source)

    (entry,) = connected.json("list", "stock-count")["environments"]
    assert (entry["name"], entry["revision"]) == ("stock-count", revision)
    with serving(StockClerk) as host:
        summary = connected.json("eval", "stock-count", "--model=m", f"--base-url=http://{host}/v1")
    assert (summary["mean_reward"], summary["failed"]) == (1, 0)
