"""Choosing and installing a ready-made agent. The agents themselves run under compat/."""

import os
import shutil

import pytest
from stored_runs import run_one

import pentagym as pg
from pentagym.environment.presets import with_harness
from pentagym.envs import code_repair
from pentagym.harness.agents.presets import PRESETS, opencode
from pentagym.rollout.fingerprint import describe_environment
from pentagym.system import install


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


class WithLinter(pg.Workspace):
    @pg.tool
    async def lint(self) -> str:
        """Check the code."""


async def own(episode):
    await episode.chat("Hi")


def env_with(harness):
    return pg.Environment(["Hi"], harness=harness, reward=len)


def test_a_swap_is_a_copy_with_another_identity():
    before = describe_environment(code_repair.env)
    swapped = [describe_environment(with_harness(code_repair.env, name)) for name in PRESETS]
    assert describe_environment(code_repair.env) == before
    assert len({found["harness_digest"] for found in (before, *swapped)}) == 3
    assert {found["reward_digest"] for found in swapped} == {before["reward_digest"]}
    assert describe_environment(with_harness(code_repair.env, "opencode")) == swapped[0]


def test_a_workspaces_own_tools_give_way_to_the_agents_and_others_stay():
    loop = pg.ToolLoop([pg.Workspace, add])
    command = with_harness(env_with(loop), "opencode").harness
    assert list(command.tools.toolbox.tools) == ["add"]
    assert len(loop.tools.toolbox.tools) == 6


@pytest.mark.parametrize(
    ("harness", "name", "said"),
    [
        (None, "open-code", "no harness named 'open-code', only opencode and mini-swe-agent"),
        (own, "opencode", "a harness of its own"),
        (pg.Command(["agent"]), "opencode", "a harness of its own"),
        (pg.ToolLoop(user=pg.SimulatedUser(pg.ScriptedModel("a"))), "opencode", "simulated user"),
        (pg.ToolLoop(WithLinter), "opencode", "tool lint cannot share a sandbox"),
        (None, "mini-swe-agent", "no pg.Workspace"),
        (pg.ToolLoop([pg.Workspace, add]), "mini-swe-agent", "it has tools"),
    ],
)
def test_a_swap_that_makes_no_sense_is_refused(harness, name, said):
    with pytest.raises(pg.InputError, match=said):
        with_harness(env_with(harness), name)


def test_each_part_of_a_mixture_is_swapped_or_named():
    mixed = pg.mix({"code": code_repair.env, "sums": env_with(pg.ToolLoop(add))})
    parts = with_harness(mixed, "opencode").parts
    assert [type(part.harness) for part in parts.values()] == [pg.Command] * 2
    with pytest.raises(pg.InputError, match="cannot be the harness of sums"):
        with_harness(mixed, "mini-swe-agent")


def test_a_preset_is_always_sandboxed():
    with pytest.raises(pg.InputError, match="needs a sandbox"):
        pg.Command.preset("opencode", sandbox=False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PENTAGYM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_failed_install_says_why_and_is_tried_again_but_a_whole_one_is_not(cache):
    def broken(folder):
        install.run(["sh", "-c", f"touch {folder}/half; echo No such version >&2; exit 1"])

    with pytest.raises(pg.InputError, match="No such version"):
        install.installed("agent", broken)
    folder = install.installed("agent", lambda folder: (folder / "whole").touch())
    assert [file.name for file in folder.iterdir()] == ["whole"]
    assert install.installed("agent", broken) == folder


def test_opencode_comes_from_path_only_at_its_version(cache, tmp_path, monkeypatch):
    shutil.copy(shutil.which("true"), tmp_path / "opencode")
    monkeypatch.setenv("PATH", str(tmp_path))
    preset = PRESETS["opencode"]
    with pytest.raises(pg.InputError, match=f"needs npm, or else OpenCode {preset.version} on"):
        preset.install("bubblewrap")
    monkeypatch.setattr(opencode, "run", lambda command: preset.version)
    copied = preset.install("bubblewrap") / "opencode"
    assert copied.read_bytes() == (tmp_path / "opencode").read_bytes()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's sandboxes run as another user")
def test_a_cache_that_the_sandbox_cannot_reach_is_named(cache):
    (cache / f"opencode-{PRESETS['opencode'].version}").mkdir(parents=True)
    cache.chmod(0o700)
    with pytest.raises(pg.InputError, match="Set PENTAGYM_CACHE"):
        run_one(["a"], pg.Command.preset("opencode"))
