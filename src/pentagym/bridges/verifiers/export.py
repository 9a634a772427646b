"""`export ENV --format verifiers`: write a package for `vf-eval`, with a config for prime-rl."""

import json
import re
import shlex
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import IO

from pentagym.analysis.export.folders import check_new, new_folder
from pentagym.bridges import pipes
from pentagym.bridges.packaged import Packaged, refuse_secrets, toml_value
from pentagym.bridges.tasks import digest_of, for_training, splits_of
from pentagym.bridges.verifiers.releases import CURRENT, LAST_LEGACY
from pentagym.core import defaults
from pentagym.core.errors import InputError
from pentagym.core.task import Share, share_of
from pentagym.environment.environment import Environment
from pentagym.environment.loading import load_environment
from pentagym.reward.group import needs_group

_OUTSIDE = Path(__file__).with_name("outside")
_PROJECT = """\
[project]
name = "{name}"
version = "0.1.0"
description = "A Pentagym environment as a verifiers task set."
requires-python = ">=3.11"
# Pentagym is not needed here: it runs in the Python that {module}/export.json names.
dependencies = ["verifiers>={legacy}"]

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[tool.hatch.build.targets.wheel]
packages = ["{module}"]
# Or a .gitignore further up could leave out the tasks.
artifacts = ["{module}/*.json", "{module}/*.jsonl"]
"""
_PRIME_RL = f"""\
# Install this package beside prime-rl, and run: uv run --no-sync rl @ prime-rl.toml
max_steps = {defaults.STEPS}
seq_len = 8192

# prime-rl needs a renderer for the model: name one under [orchestrator.renderer] for a fine-tune.
[model]
name = "Qwen/Qwen3-0.6B"

[ckpt]

[inference]

[trainer]

[orchestrator]
batch_size = {defaults.TASKS_PER_STEP * defaults.SAMPLES}
group_size = {defaults.SAMPLES}
"""


def write(address: str, arguments: dict[str, str], out: Path | None) -> Packaged:
    name = _package_name(out.expanduser().resolve().name if out else address)
    out = (out or Path(name)).expanduser()
    check_new(out)
    env = for_training(load_exportable(address, arguments))
    refuse_secrets(address, arguments)
    counts = [tasks.scan().count for tasks in splits_of(env).values()]
    with new_folder(out) as draft:
        _write_package(draft, name, env, address, arguments)
    install = shlex.join(["pip", "install", str(out.resolve())])
    run = f"vf-eval {name} --no-push --model NAME --client.base-url URL --client.api-key-var VAR"
    return Packaged(str(out), sum(counts), f"{install} && {run}")


def load_exportable(address: str, arguments: dict[str, str]) -> Environment:
    env = load_environment(address, **arguments)
    if needs_group(env.reward):
        raise InputError(
            f"The reward of {address} compares a task's samples with each other, but verifiers "
            "scores each one alone."
        )
    return env


def _package_name(text: str) -> str:
    """The prefix keeps an environment called json or harbor from shadowing that module."""
    last = text.rstrip("/").rpartition("/")[2].replace(".py", "")
    words = re.findall(r"[a-z0-9]+", last.lower().removeprefix("pentagym-")[:60])
    return "-".join(["pentagym", *(words or ["env"])])


def _write_package(
    folder: Path, name: str, env: Environment, address: str, arguments: dict[str, str]
) -> None:
    module = folder / name.replace("-", "_")
    module.mkdir(parents=True)
    shutil.copyfile(_OUTSIDE / "exported.py", module / "__init__.py")
    shutil.copyfile(pipes.__file__, module / "pipes.py")
    with (module / "tasks.jsonl").open("w", encoding="utf-8") as stream:
        shares = _write_tasks(env, stream)
    export = {
        "python": sys.executable,
        "folder": str(Path.cwd()),
        "environment": {"address": address, "arguments": arguments},
        "held_out": env.eval_tasks is not None,
    }
    files = {
        module / "export.json": json.dumps(export, indent=2) + "\n",
        folder / "pyproject.toml": _PROJECT.format(
            name=name, module=module.name, current=CURRENT, legacy=LAST_LEGACY
        ),
        folder / "prime-rl.toml": _prime_rl_config(name, env, shares),
    }
    for path, text in files.items():
        path.write_text(text, "utf-8")


def _write_tasks(env: Environment, stream: IO[str]) -> dict[str, list[Share]]:
    """Return, for each split, the environments of a mixture that have tasks in it."""
    shares: dict[str, set[Share]] = defaultdict(set)
    for split, tasks in splits_of(env).items():
        for task in tasks:
            shares[split].add(share := share_of(task))
            # The prompt is only for verifiers to show: the harness makes the real one.
            prompt = "\n\n".join(message.content for message in task.messages)
            row = {"id": task.id, "split": split, "part": share.name, "prompt": prompt}
            stream.write(json.dumps(row | {"digest": digest_of(task)}) + "\n")
    return {split: sorted(found) for split, found in shares.items()}


def _prime_rl_config(package: str, env: Environment, shares: dict[str, list[Share]]) -> str:
    """Each environment of a mixture is a source of its own, with its weight and token limit."""
    sources = (
        _prime_rl_source(package, env, split, share) for split in shares for share in shares[split]
    )
    return "\n".join([_PRIME_RL, *sources])


def _prime_rl_source(package: str, env: Environment, split: str, share: Share) -> str:
    max_tokens = env.parts.get(share.name, env).max_tokens
    settings = {
        # prime-rl names a log file after it.
        "name": f"{package}-{list(env.parts).index(share.name) + 1}" if env.parts else package,
        "ratio": share.weight if env.parts and split == "train" else None,
        "sampling.max_completion_tokens": max_tokens,
        "env.taskset.id": package,
        "env.taskset.split": split,
        "env.taskset.part": share.name if env.parts else None,
    }
    lines = [f"{key} = {toml_value(value)}" for key, value in settings.items() if value is not None]
    return "\n".join([f"[[orchestrator.{split}.source]]", *lines, ""])
