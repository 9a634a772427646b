import pytest

from pentagym.core import secrets
from pentagym.system.process import ProgramFailed, ProgramTimedOut, run


def test_arguments_and_input_reach_the_program_unchanged(tmp_path):
    assert run(["echo", "$HOME; a"]) == b"$HOME; a\n"
    assert run(["cat"], stdin=b"\xff\0\r\n") == b"\xff\0\r\n"
    assert run(["cat"]) == run(["cat"], stdin=b"") == b""
    (tmp_path / "input").write_text("from a file")
    with (tmp_path / "input").open("rb") as stream:
        assert run(["cat"], stdin=stream) == b"from a file"


def test_variables_are_added_or_removed_and_a_git_hooks_are_never_inherited(monkeypatch):
    for name in ("KEPT", "REMOVED", "GIT_DIR"):
        monkeypatch.setenv(name, name)
    script = "echo $KEPT $REMOVED $GIT_DIR $ADDED"
    assert run(["sh", "-c", script], env={"REMOVED": None, "ADDED": "new"}) == b"KEPT new\n"


def test_a_failure_shows_the_end_of_the_output_without_keys():
    secrets.remember("key-of-test-process-1")
    with pytest.raises(ProgramFailed) as raised:
        run(["sh", "-c", "seq 500; echo bad key-of-test-process-1. >&2; exit 3"], name="tool")
    message, lines = str(raised.value), raised.value.last_lines().splitlines()
    assert message.startswith("`tool` failed: ") and message.endswith("500 bad [redacted].")
    assert len(message) < 900 and raised.value.stderr == "bad [redacted].\n"
    assert (lines[0], lines[-1]) == ("[461 earlier lines are left out]", "bad [redacted].")


def test_a_program_is_killed_at_its_time_limit():
    with pytest.raises(ProgramTimedOut, match=r"`sleep 60` took over 0\.01 s"):
        run(["sleep", "60"], timeout=0.01)
