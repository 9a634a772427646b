"""Installs into the cache, with the real pip and a folder of wheels in place of an index."""

import subprocess
import sys

import pytest
from hub.packages import write_wheel

from pentagym.core.errors import InputError
from pentagym.system import install, shared_venvs


def test_a_virtual_environment_gets_its_packages_but_never_one_named_pentagym(
    tmp_path, monkeypatch
):
    write_wheel(tmp_path, "plain")
    write_wheel(tmp_path, "needy", requires=["pentagym"])
    write_wheel(tmp_path, "pentagym")
    monkeypatch.setenv("PENTAGYM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    python = install.virtual_environment("plain", sys.executable, ["plain"]) / "bin" / "python"
    subprocess.run([python, "-I", "-c", "import plain"], check=True)
    with pytest.raises(InputError, match=r"`pip install` failed: .*conflict"):
        install.install_packages(python, ["needy"])


def test_the_commands_of_a_dependency_work_once_it_is_installed(tmp_path, monkeypatch):
    def fill(python):
        (command := python.with_name("grade")).write_text(f"#!{python}\nprint(1)")
        command.chmod(0o755)

    monkeypatch.setenv("PENTAGYM_CACHE", str(tmp_path))
    folder = install.filled_environment("graded", sys.executable, fill)
    assert subprocess.check_output([folder / "bin" / "grade"]) == b"1\n"


def test_uv_is_told_to_refuse_pentagym_too(tmp_path):
    words = install.Uv(tmp_path).for_cache(tmp_path / "python", copy=True).words
    never = tmp_path / "never.txt"
    assert {f"--constraint={never}", f"--build-constraint={never}", "--link-mode=copy"} <= {*words}
    assert never.read_text() == "pentagym<0\n"


def test_a_date_never_hides_a_private_package(tmp_path):
    def options(*indexes):
        return shared_venvs.date_options("2026", list(indexes), "openai".__eq__)

    for name in ("Our_Grader", "openai"):
        (tmp_path / name).mkdir()
    exempt = "--exclude-newer-package=our-grader=false"
    assert options() == ["--exclude-newer=2026"]
    assert options(tmp_path.as_uri()) == options(str(tmp_path)) == [*options(), exempt]
    assert options("https://example.com/simple") == options(f"{tmp_path}/missing") == []


def test_a_password_in_a_url_is_not_shown():
    with pytest.raises(InputError, match="Cannot fetch https://example") as raised:
        install.run(["sh", "-ec", "--", "echo Cannot fetch https://me:s3cret@example.com; exit 1"])
    assert "s3cret" not in str(raised.value)
