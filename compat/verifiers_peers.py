"""What the tests of both directions share: verifiers' own commands, and a scripted endpoint."""

import asyncio
import json
import os
import threading
from contextlib import contextmanager

import pentagym as pg
from bench.common import ROOT, run, venv_of
from pentagym.bridges.verifiers import packages, releases, venvs
from pentagym.gateway.server import Gateway

os.environ.setdefault("PENTAGYM_CACHE", str(ROOT / ".cache" / "agents"))

PROGRAMS = ROOT / "compat" / "verifiers_programs"
KEY = "none"


def peer(generation, program, *arguments, cwd, path=None, uv=False, tokenizers=False, python=None):
    """Run a command of verifiers' own environment, or `python`'s. `path` has the packages."""
    legacy = "verifiers-legacy-training" if tokenizers else "verifiers-legacy"
    name = legacy if generation == "legacy" else "verifiers"
    folder = python.parents[1] if python else venv_of(name)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PRIME_")}
    env |= {"SCRIPTED_KEY": KEY, "PYTHONPATH": str(path or ""), "HF_HUB_DISABLE_TELEMETRY": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # which would double the time of every import
    if uv or python:  # or its harnesses would fetch an installer for uv
        python = python or venvs.python_for(releases.CURRENT, packages.Package(PROGRAMS))
        env["PATH"] = f"{python.parent}{os.pathsep}{env['PATH']}"
    return run([folder / "bin" / program, *map(str, arguments)], timeout=900, env=env, cwd=cwd)


def vf_eval(taskset, url, *options, cwd, path, **where):
    """The episodes that the current `vf-eval` saved."""
    client = ["--client.base-url", url, "--client.api-key-var", "SCRIPTED_KEY"]
    quiet = ["--no-push", "--no-rich", "--output-dir", "theirs"]
    words = [taskset, "--model", "scripted", *client, *quiet, *options]
    peer("current", "vf-eval", *words, cwd=cwd, path=path, **where)
    return saved(cwd / "theirs", "traces.jsonl")


def reward_of(episode):
    rewards = episode["traces"][0]["rewards"].values()
    return sum(r["score"] * r["weight"] for r in rewards) if episode["ok"] else None


def saved(folder, name):
    (file,) = folder.rglob(name)
    return [json.loads(line) for line in file.read_text().splitlines()]


def evaluate(env, script, out, **options):
    """The rollouts, by task id."""
    model, limits = pg.ScriptedModel(script), pg.Limits(max_failures=1)
    pg.evaluate(env, model, out=out, limits=limits, **options)
    return {rollout.task.id: rollout for rollout in pg.read_rollouts(out)}


@contextmanager
def in_background():
    """A function that runs a coroutine on a loop in another thread."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def served(script):
    gateway = Gateway()
    gateway.register(pg.ScriptedModel(script), KEY)
    with in_background() as wait:
        wait(gateway.start())
        try:
            yield f"{gateway.url}/v1"
        finally:
            wait(gateway.close())
