"""The real Unsloth on a CPU, and the TRL of the old Unsloth, which itself needs a GPU to import."""

import pytest
from safetensors.torch import load_file

from bench.common import ROOT
from compat.trainer_model import ENVS, tiny_model
from compat.trainer_peers import probe, run_in
from pentagym.system.peers import version_of


@pytest.mark.parametrize(
    ("example", "env"), [("with_unsloth.py", "adder"), ("with_old_unsloth.py", "brief")]
)
def test_the_example_takes_a_lora_step(example, env, tmp_path):
    options = ["--env", f"{ENVS}:{env}", "--model", tiny_model(), "--steps", "1"]
    run_in("unsloth", ROOT / "examples/trainers" / example, *options, cwd=tmp_path)
    weights = load_file(tmp_path / "runs/unsloth/adapter/adapter_model.safetensors")
    once_zero = [weight for name, weight in weights.items() if "lora_B" in name]
    assert once_zero and all(weight.isfinite().all() and weight.any() for weight in once_zero)


def test_the_old_trl_is_refused_a_rollout_func_and_trains_on_the_plain_reward(tmp_path):
    ran = probe("trl-old", "trl_probe.py", tiny_model(), "tools", "single_turn", cwd=tmp_path)
    assert f"{version_of('trl-old')} is installed" in ran["tools"]
    mean = 35 / 3  # of 10, a failure, 12 and 13
    advantages = sorted(row["advantage"] for row in ran["single_turn"]["rows"])
    assert advantages == pytest.approx(sorted([10 - mean, 0, 12 - mean, 13 - mean] * 4), abs=1e-4)
    assert ran["single_turn"]["steps"][0]["grad_norm"] > 0
