"""Outside programs in Ray's workers, each of which has a gateway of its own."""

import sys
from pathlib import Path

import pytest

import pentagym as pg
from bench.common import ROOT

pytest.importorskip("ray")

SOURCE = (ROOT / "examples" / "agents" / "plain_agent.py").read_text()


@pytest.mark.parametrize("sandbox", [False, True])
def test_every_rollout_reaches_its_own_model_and_no_socket_is_left(sandbox, tmp_path):
    python = "python3" if sandbox else sys.executable
    env = pg.Environment(
        [{"prompt": str(n), "answer": n} for n in range(6)],
        harness=pg.Command([python, "-c", SOURCE, "chat"], sandbox=sandbox),
        reward=pg.reward.exact_match,
    )
    before = set(Path("/tmp").glob("pentagym-*/gateway"))
    model = pg.ScriptedModel(lambda messages: messages[0].content)
    summary = pg.evaluate(env, model, out=tmp_path, ray=True)
    assert (summary.rollouts, summary.failed, summary.mean_reward) == (6, 0, 1)
    assert set(Path("/tmp").glob("pentagym-*/gateway")) <= before
