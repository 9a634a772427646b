"""Harbor task folders, and a scripted policy whose commands are in its prompt."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pentagym as pg

DOCKERFILE = "FROM localhost/base\nWORKDIR /app\n"
TEST = """#!/bin/bash
if [ "$(cat /app/answer.txt)" = 42 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""
SOLVE = "#!/bin/bash\necho 42 > answer.txt\n"
RIGHT, WRONG = "echo 42 > answer.txt", "echo 41 > answer.txt"


def write_files(folder, files):
    for name, content in files.items():
        if content is not None:
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def prompt(*commands):
    return "Write the answer.\n" + "".join(f"$ {command}\n" for command in commands)


def make_task(folder, *commands, config="", files=None):
    usual = {
        "task.toml": config,
        "instruction.md": prompt(*commands),
        "environment/Dockerfile": DOCKERFILE,
        "tests/test.sh": TEST,
        "solution/solve.sh": SOLVE,
    }
    return write_files(folder, usual | (files or {}))


def commands_in(text):
    return [line[2:] for line in text.splitlines() if line.startswith("$ ")]


def obedient(messages):
    asked = next(message.content for message in messages if message.role == "user")
    left = commands_in(asked)[sum(message.role == "assistant" for message in messages) :]
    return {"name": "shell", "arguments": {"command": left[0]}} if left else "Done."


def play(env, script=obedient, **options):
    """The rollouts, by task."""
    with tempfile.TemporaryDirectory() as out:
        limits = pg.Limits(max_failures=1)
        with suppress(pg.RunError):  # none was scored
            pg.evaluate(env, pg.ScriptedModel(script), out=out, limits=limits, **options)
        return {rollout.task.id: rollout for rollout in pg.read_rollouts(out)}


def on_host(folder, **arguments):
    return pg.load_environment(f"harbor:{folder}", images="host", **arguments)


def outputs(rollout):
    return [m.content for turn in rollout.turns for m in turn.inputs if m.role == "tool"]
