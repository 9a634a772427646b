"""One GRPO step of a real model through an outside program, in each dialect."""

import json
import sys

import pytest

import pentagym as pg
from bench.common import ROOT
from pentagym.models.local.model import LocalSampler
from pentagym.trainer.local import replica

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENT = ROOT / "examples" / "agents" / "plain_agent.py"


@pytest.fixture
def sampled(monkeypatch):
    """For each token that the sampler drew: the ids up to and with it."""
    seen, sample = [], LocalSampler.sample

    async def watched(self, prompt_ids, *more):
        result = await sample(self, prompt_ids, *more)
        seen.extend([*prompt_ids, *result.ids[: n + 1]] for n in range(len(result.ids)))
        return result

    monkeypatch.setattr(LocalSampler, "sample", watched)
    return seen


@pytest.fixture
def trained(monkeypatch):
    """The same, for each token that the training pass learned from."""
    seen, accumulate = [], replica.accumulate_gradients

    def watched(policy, sequences, *more, **options):
        seen.extend(s.ids[: at + 1] for s in sequences for at in s.trained)
        return accumulate(policy, sequences, *more, **options)

    monkeypatch.setattr(replica, "accumulate_gradients", watched)
    return seen


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_the_trained_ids_are_the_sampled_ids(api, sampled, trained, tmp_path):
    env = pg.Environment(
        ["What is 2 + 3?", "What is 9 + 8?"],
        harness=pg.Command([sys.executable, AGENT, api]),
        reward=lambda rollout: rollout.sample,  # so that every rollout has an advantage
    )
    pg.train(env, MODEL, out=tmp_path, steps=1, tasks_per_step=2, samples=2, max_tokens=6)
    parents = [[turn.parent for turn in r.turns] for r in pg.read_rollouts(tmp_path)]
    assert parents == [[None, 0]] * 4
    assert len(sampled) >= 8 and sorted(trained) == sorted(sampled)
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row["gradient_norm"] > 0 and row["logprob_gap"] < 0.01
