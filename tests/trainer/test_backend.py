import json
import subprocess
import sys
from pathlib import Path


def test_both_loops_run_and_resume_on_a_back_end_without_torch(tmp_path):
    script = Path(__file__).parents[1] / "fake_backend.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sft, rl = (
        json.loads((tmp_path / f"{n}/run.json").read_text())["results"] for n in ("sft", "rl")
    )
    assert sft["loss_after"] < sft["loss_before"] / 2
    assert (rl["before"]["mean_reward"], rl["after"]["mean_reward"]) == (0, 1)
    assert "Resuming after step 2." in done.stderr
    logit, version = json.loads((tmp_path / "rl/model/weights.json").read_text())
    assert logit > 0 and version == 4
