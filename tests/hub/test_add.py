"""`pentagym add`, with the real pip and git. The slower cases, and uv, are in compat/."""

import base64
import os
import pty
from http.server import SimpleHTTPRequestHandler

import pytest
from hub.packages import commit, git, serving, write_project, write_wheel

from pentagym.core.errors import InputError, RunError
from pentagym.hub.add import install, prepare


def test_with_no_terminal_it_shows_the_plan_and_runs_nothing(python, tmp_path):
    source = write_project(tmp_path / "source")
    revision = commit(source)
    done = python.pentagym("add", source.as_uri())
    assert done.returncode == 2
    for expected in (revision, "its own build backend", "pip wheel", "Pass --yes"):
        assert expected in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("typed", "agreed"), [("y\n", True), ("\n", False)])
def test_it_asks_at_a_terminal(python, tmp_path, typed, agreed):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed.encode())
    done = python.pentagym("add", write_project(tmp_path / "source"), stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert "Install it? [y/N]" in done.stderr
    assert (done.returncode, (tmp_path / "ran").exists()) == (0 if agreed else 1, agreed)
    assert ("at sha256:" in done.stdout) == agreed


def test_a_package_with_no_environment_is_not_installed(python, tmp_path):
    write_wheel(tmp_path / "index", "plain")
    for source in ("plain", write_project(tmp_path / "source", "plain", offers=[])):
        done = python.pentagym("add", source, "--yes")
        assert done.returncode == 2
        assert "plain 1.0 offers no environment" in done.stderr
    assert python.run("-c", "import plain").returncode == 1


def private_server(folder, password):
    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(folder / ".git" / path.split("?")[0].removeprefix("/datasets/team/riddle/"))

        def do_GET(self):
            expected = base64.b64encode(f"me:{password}".encode()).decode()
            if password is None or self.headers["Authorization"] == f"Basic {expected}":
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            return self.end_headers()

        def log_message(self, *_):
            pass

    return serving(Handler)


def test_credentials_are_used_but_never_shown_or_kept(python, tmp_path):
    python.env["GIT_CONFIG_GLOBAL"] = os.devnull
    commit(write_project(tmp_path / "source"))
    with private_server(tmp_path / "source", "s3cret") as host:
        runs = [
            python.pentagym("add", f"http://{who}@{host}/datasets/team/riddle", "--yes")
            for who in ("s3cret", "me:wrong-s3cret", "me:s3cret")
        ]
    assert [done.returncode for done in runs] == [2, 2, 0]
    assert f"from http://{host}/datasets/team/riddle at" in runs[2].stdout
    assert not any("s3cret" in done.stdout + done.stderr for done in runs)
    kept = [file for file in python.folder.glob("lib/**/*") if file.is_file()]
    assert not any(b"s3cret" in file.read_bytes() for file in kept)


def test_a_hugging_face_repository_can_be_added_frozen_and_removed(python, tmp_path):
    revision = commit(write_project(tmp_path / "source"))
    with private_server(tmp_path / "source", None) as host:
        python.env["HF_ENDPOINT"] = f"http://{host}"
        assert python.json("add", "hf:datasets/team/riddle@main", "--yes")["revision"] == revision
    packages = next(python.folder.glob("lib/*/site-packages"))
    frozen = python.run("-m", "pip", "freeze", "--path", packages).stdout
    assert f"riddle-env @ git+http://{host}/datasets/team/riddle@{revision}" in frozen
    python.run("-m", "pip", "uninstall", "--yes", "riddle-env")
    assert not list(packages.glob("riddle*"))


def test_branches_short_commits_and_subfolders(tmp_path):
    source = tmp_path / "source"
    write_project(source / "envs" / "one")
    first = commit(source)
    git(source, "branch", "team/old")
    write_project(source / "envs" / "one", prompt="second")
    commit(source)
    for revision in ("team/old", first[:8]):
        with prepare(f"git+{source.as_uri()}@{revision}#subdirectory=envs/one") as plan:
            assert plan.revision == first
            assert "first" in (plan.folder / "backend.py").read_text()
    for tail, problem in (("@nope", "no branch, tag or commit nope"), ("", "no pyproject.toml")):
        with pytest.raises(InputError, match=problem), prepare(source.as_uri() + tail):
            pass


def test_a_folder_that_changes_after_it_was_shown_is_refused(tmp_path):
    source = write_project(tmp_path / "source", offers=[])
    with prepare(str(source)) as plan, pytest.raises(RunError, match="has changed"):
        (source / "surprise.py").write_text("")
        install(plan)


def test_large_files_that_did_not_arrive_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)  # as if git-lfs were not set up
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    source = write_project(tmp_path / "source")
    (source / ".gitattributes").write_text("*.parquet filter=lfs\n")
    (source / "tasks.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    commit(source)
    with pytest.raises(InputError, match="parquet is stored in Git LFS"), prepare(source.as_uri()):
        pass
