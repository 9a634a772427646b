import asyncio

import pytest

import pentagym as pg
from pentagym.core.errors import SandboxFailure


def play(tmp_path, calls, kind=pg.Workspace, files=None):
    """The tools' results, and the workspace after the reward has used it."""
    seen = []

    async def reward(rollout):
        seen.append((rollout.messages, rollout.state))
        return (await rollout.state.sandbox.run("exit 5")).exit_code

    task = {"prompt": "Work.", "files": files}
    env = pg.Environment([task], harness=pg.ToolLoop(kind), reward=reward)
    script = [[{"name": name, "arguments": arguments} for name, arguments in calls], "Done."]
    pg.evaluate(env, model=pg.ScriptedModel(script), out=tmp_path)
    assert [rollout.reward for rollout in pg.read_rollouts(tmp_path)] == [5]
    [(messages, workspace)] = seen
    return [message.content for message in messages if message.role == "tool"], workspace


def test_the_tools_share_one_folder_which_is_closed_after_the_reward(tmp_path):
    calls = [
        ("edit_file", {"path": "a.py", "old": "1", "new": "2"}),
        ("write_file", {"path": "pkg/b.py", "content": "y = 3"}),
        ("python", {"code": "import a, pkg.b; print(a.x * pkg.b.y)"}),
        ("shell", {"command": "cd pkg"}),
        ("shell", {"command": "ls; echo oops >&2; false"}),
        ("read_file", {"path": "a.py"}),
    ]
    results, workspace = play(tmp_path, calls, files={"a.py": "x = 1\r\n"})
    assert results[2:] == ["6", "[no output]", "b.py\noops\n[exit status 1]", "x = 2\r\n"]
    with pytest.raises(SandboxFailure, match="closed"):
        asyncio.run(workspace.sandbox.run("true"))


def test_mistakes_are_shown_to_the_model(tmp_path):
    mistakes = {
        "No such file": ("read_file", {"path": "absent"}),
        "from 1 to 1": ("read_file", {"path": "a", "first_line": 5}),
        "occurs 2 times": ("edit_file", {"path": "a", "old": "x", "new": "y"}),
        "occurs 0 times": ("edit_file", {"path": "a", "old": "z", "new": "y"}),
        "is empty": ("edit_file", {"path": "a", "old": "", "new": "y"}),
        "Outside the work folder": ("write_file", {"path": "/usr/a", "content": ""}),
        "null character": ("shell", {"command": "\0"}),
        "ZeroDivisionError": ("python", {"code": "1 / 0"}),
    }
    results, _ = play(tmp_path, mistakes.values(), files={"a": "xx"})
    for expected, result in zip(mistakes, results, strict=True):
        assert expected in result


def test_cut_output_says_so_and_can_be_read_on(tmp_path):
    calls = [
        ("shell", {"command": "cat long"}),
        ("read_file", {"path": "long"}),
        ("read_file", {"path": "long", "first_line": 1601}),
    ]
    lines = [f"{number:9}" for number in range(1, 2001)]
    results, _ = play(tmp_path, calls, files={"long": "\n".join(lines)})
    assert "bytes of output were cut" in results[0]
    assert results[1].endswith("[cut in line 1601 of 2000; use first_line to read on]")
    assert results[2] == "\n".join(lines[1600:])


def test_a_subclass_sets_files_and_limits_and_adds_tools(tmp_path):
    class Quick(pg.Workspace):
        def make_sandbox(self, task):
            return pg.Sandbox(files={"prompt": task.prompt}, timeout=0.05)

        @pg.tool
        async def hint(self) -> str:
            """Get a hint."""
            return (await self.sandbox.get("prompt")).decode()

    results, _ = play(tmp_path, [("shell", {"command": "sleep 60"}), ("hint", {})], Quick)
    assert "over the limit on time" in results[0]
    assert results[1] == "Work."
