"""The resources servers of a NeMo Gym checkout.

A server loads if, with one of its configs, `nemo-gym:NAME` reads all its rows, starts it, and gets
a reward for its first row. The policy and the judge give one fixed reply. It all runs on a copy of
the checkout, in bubblewrap, with no network and no keys. One virtual environment holds the
requirements of all servers, with two exceptions. One that needs a package from outside the index
lacks a download, once its config and rows are accepted. One that lists torch, whose usual build
takes gigabytes, is started without its requirements, and skipped if it imports one. It needs `uv`.
"""

import gc
import hashlib
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from unittest.mock import patch

import pentagym as pg
from pentagym.bridges import nemo_gym
from pentagym.bridges.nemo_gym import launcher
from pentagym.bridges.nemo_gym.config import AGENTS, OWN_CODE, Lacks, Refused
from pentagym.bridges.nemo_gym.installation import (
    Installation,
    find_gym,
    requirements_of,
)
from pentagym.bridges.server_process import FAILED_DOWNLOAD
from pentagym.core.dialects.base import NO_CONTROLS
from pentagym.core.errors import InputError, PentagymError
from pentagym.system import install

from . import Entry

_ROOT = Path(__file__).parents[2]
_FORK_SERVER = _ROOT / "compat" / "nemo_gym_peer" / "fork_server.py"
_NOT_FETCHED = re.compile(r"://|^(torch|bert-score)")
_OUTSIDE = "a package from outside the index"
_SECONDS = 120
_REPLY = "The answer is \\boxed{1}. <action>Left</action>"


def census(folder: Path, *only: str) -> Iterator[Entry]:
    gym = find_gym(folder.parent if folder.name == "resources_servers" else folder)
    assert gym is not None
    python = _shared_environment(gym)
    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(gym.root, f"{work}/Gym", ignore=shutil.ignore_patterns(".git", ".venv"))
        jail = ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent", "--ro-bind", "/"]
        jail += ["/", "--dev", "/dev", "--proc", "/proc", "--bind", work, work, "--chdir", work]
        variables = {"HOME": work, "TMPDIR": work, "PENTAGYM_CACHE": work}
        variables |= {"PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1"}
        variables |= {"PENTAGYM_UNSAFE_HOST": "1", "PYTHONPATH": str(_ROOT), "OMP_NUM_THREADS": "1"}
        # Or each server would compile what it imports.
        jail += ["--bind", *[str(python.parents[1])] * 2]
        command = [*jail, sys.executable, "-m", __name__, python, *only]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as inside:
            yield from (Entry(*json.loads(line)) for line in inside.stdout)
        if inside.returncode:
            raise SystemExit("The census did not finish.")


def _shared_environment(gym: Installation) -> Path:
    wanted = set()
    agents = [gym.root / "responses_api_agents" / name for name in OWN_CODE]
    for folder in (*_servers(gym), *filter(Path.is_dir, agents)):
        configs = "".join(path.read_text() for path in _configs(folder))
        runs = folder in agents or any(f" {kind}:" in configs for kind in (*AGENTS, *OWN_CODE))
        if runs and not any(map(_NOT_FETCHED.search, lines := requirements_of(folder))):
            wanted.update(lines)
    plan = launcher.read_plan(gym, "example_single_tool_call", None, None)
    # uv does not see the inherited packages, of which these must stay as they are.
    pins = [f"{n}=={plan.described['installed'][n]}" for n in ("openai", "antlr4-python3-runtime")]
    lines = [*sorted(wanted), *pins]

    def fill(python: Path) -> None:
        (site,) = python.parents[1].glob("lib/python*/site-packages")
        (site / "nemo-gym.pth").write_text(plan.described["site"])
        install.run(["uv", "pip", "install", "--quiet", f"--python={python}", "--", *lines])

    key = hashlib.sha256(str([plan.python, lines]).encode()).hexdigest()[:12]
    folder = install.filled_environment(f"nemo-gym-census-{key}", str(plan.python), fill)
    return folder / "bin" / "python"


def _servers(gym: Installation) -> list[Path]:
    return sorted(app.parent for app in gym.root.glob("resources_servers/*/app.py"))


def _configs(server: Path) -> list[Path]:
    return sorted(server.glob("configs/*.yaml"), key=lambda p: (p.stem != server.name, p.stem))


def _inside(python: str, *only: str) -> None:
    """The bridge as it is, but for a Python that forks, and needs nothing more installed."""
    logging.getLogger("pentagym").setLevel(logging.ERROR)
    root, path, stand_in = (Path.cwd() / name for name in ("Gym", "forks", "python"))
    words = shlex.join([sys.executable, "-IS", str(_FORK_SERVER), "run", str(path)])
    stand_in.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    stand_in.chmod(0o755)
    first = os.pathsep.join([str(Path(launcher.gym_main.__file__).parent), str(root)])
    forks = subprocess.Popen(
        [python, _FORK_SERVER, "serve", path],
        env=os.environ | {"PYTHONPATH": first},
        stdout=subprocess.PIPE,
    )
    assert forks.stdout.readline() == b"ready\n"
    os.environ["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    gym = Installation(root, stand_in)
    with (
        patch.object(nemo_gym, "find_gym", lambda given: gym),
        patch.object(nemo_gym, "open_judge", lambda *given: _Judge(_reply)),
        patch.object(launcher, "with_requirements", _installed),
    ):
        for server in _servers(gym):
            if not only or server.name in only:
                print(json.dumps(astuple(_entry_of(server))), flush=True)
                gc.collect()  # which ends its process


def _installed(python, site, installed, name, wanted, server):
    if urls := [line for line in wanted if "://" in line]:
        raise Lacks(", ".join(urls), _OUTSIDE)
    return python


class _Judge(pg.ScriptedModel):
    """Like an endpoint, it takes a request for a response format."""

    native_controls = True

    async def complete(self, request):
        return await super().complete(replace(request, controls=NO_CONTROLS))


def _reply(messages):
    return _REPLY


def _entry_of(server: Path) -> Entry:
    """Its other configs are tried only after a refusal."""
    refusals, skipped = [], False
    bare = any(map(_NOT_FETCHED.search, requirements_of(server)))
    for config in _configs(server):
        try:
            _score_a_row(f"{server.name}/{config.stem}")
        except PentagymError as error:
            print(f"{server.name}/{config.stem}: {error}", file=sys.stderr)
            skipped |= bare and "No module named" in str(error)
            if isinstance(error, Lacks):
                return Entry(server.name, "lacks", error.reason)
            refusals.append((isinstance(error, Refused) and error.reason) or str(error))
        else:
            return Entry(server.name, "loads")
    if skipped:
        return Entry(server.name, "skipped", "needs torch")
    return Entry(server.name, "refused", refusals[0] if refusals else "no config")


def _score_a_row(name: str) -> None:
    try:
        env = pg.load_environment(f"nemo-gym:{name}", gym="Gym")
    except Lacks as error:
        if error.reason == _OUTSIDE:
            plan = launcher.read_plan(nemo_gym.find_gym("Gym"), name, None, None)
            train, held_out = plan.datasets.splits()
            (held_out or train).scan()
        raise
    (env.eval_tasks or env.tasks).scan()
    with tempfile.TemporaryDirectory() as out:
        limits = pg.Limits(rollout_timeout=_SECONDS, reward_timeout=_SECONDS)
        try:
            pg.evaluate(env, pg.ScriptedModel(_reply), limit=1, out=out, limits=limits)
            (rollout,) = pg.read_rollouts(out)
            problem = rollout.error if rollout.crashed or rollout.reward is None else None
        except InputError:
            raise
        except PentagymError as error:
            problem = str(error)
    if problem and FAILED_DOWNLOAD.search(problem):
        raise Lacks(problem, "a download as it scores")
    if problem:
        raise Refused(problem, "starts, but gives no reward")


if __name__ == "__main__":
    _inside(*sys.argv[1:])
