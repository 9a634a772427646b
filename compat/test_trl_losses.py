"""The same rollouts through our learner and TRL's trainers: advantages, loss and gradients."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from made_rollouts import REWARDS, Learner, gradients_of, make_groups
from safetensors.torch import load_file, save_file
from tiny_models import folder_of, shake

from bench.common import run
from compat.trainer_peers import python_of
from pentagym.models.local.policy import load_policy
from pentagym.trainer.algorithms import choose_algorithm
from pentagym.trainer.sequences import sequences_of

TEMPERATURE = 0.8
AS_TRL = {
    "grpo": {"loss_type": "dapo"},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "cispo": {"loss_type": "cispo", "epsilon_high": 3.0},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "rloo": {},
    "distillation": {},
}
# No rollout here is of exactly its group's mean, so every one is trained.
INFORMATIVE = [[1, 0, 0, 0.5], [0.2, 0.1, 0.9, 0.5], [3, 2, 1, -1]]


class Case(NamedTuple):
    name: str
    sampler: str = "exact"
    noise: float = 0.0
    kl: float = 0.0
    entropy: float = 0.0
    uninformative: bool = False
    """With a failed rollout, and a group of equal rewards."""

    def __str__(self):
        return "_".join(map(str, self)).replace(".", "")


LEARNED = [name for name in AS_TRL if name != "distillation"]
GRPO_TRAINER = [name for name in LEARNED if name != "rloo"]
CASES = [
    *(Case(name) for name in AS_TRL),
    *(Case(name, "stale", 0.25) for name in LEARNED),  # far enough off for clips to bind
    Case("cispo", "stale", 1.5),  # and for weights to be truncated
    *(Case(name, "inexact", 1.5) for name in GRPO_TRAINER),
    *(Case(name, "stale", 0.25, kl=0.3, entropy=0.05) for name in GRPO_TRAINER),
    *(Case(name, uninformative=True) for name in LEARNED),
]


def start(case):
    """The learner takes its base model before the weights move, as TRL does."""
    policy = load_policy(folder_of("llama"), full=True)
    teacher = load_policy(folder_of("qwen3")) if case.name == "distillation" else None
    algorithm = choose_algorithm(case.name, kl=case.kl, entropy=case.entropy)
    learner = Learner(policy, 1e-3, algorithm, teacher)
    shake(policy)
    groups = make_groups(
        policy,
        [*REWARDS, [1] * 4] if case.uninformative else INFORMATIVE,
        turns=1 if case.name == "rloo" else 2,  # TRL's RLOO cannot mask tool results
        noise=case.noise,
        age=case.sampler == "stale",
        temperature=TEMPERATURE,
    )
    return learner, algorithm, groups


def as_row(rollout):
    (sequence,) = sequences_of(rollout, 0.0)
    sampled = dict(zip(sequence.trained, sequence.logprobs, strict=True))
    reply = range(sequence.trained[0], len(sequence.ids))
    return {
        "prompt_ids": sequence.ids[: reply.start],
        "completion_ids": sequence.ids[reply.start :],
        "logprobs": [sampled.get(at, 0.0) for at in reply],
        "env_mask": [int(at in sampled) for at in reply],
        "rewards": rollout.reward,
    }


def for_trl(case, groups):
    rows = [as_row(rollout) for group in groups for rollout in group]
    config = AS_TRL[case.name] | {"beta": case.kl}
    if case.name != "rloo":
        config |= {"entropy_coef": case.entropy, "vllm_importance_sampling_mode": "token_truncate"}
    return {
        "trainer": "rloo" if case.name == "rloo" else "grpo",
        "model": folder_of("llama"),
        "teacher": folder_of("qwen3") if case.name == "distillation" else None,
        "config": config,
        "sampler": case.sampler,
        "samples": len(groups[0]),
        "temperature": TEMPERATURE,
        "rows": {key: [row[key] for row in rows] for key in rows[0]},
    }


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    for case in CASES:
        learner, _, groups = start(case)
        (folder / f"{case}.json").write_text(json.dumps(for_trl(case, groups)))
    save_file(learner.policy.model.state_dict(), folder / "weights.safetensors")
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TORCHDYNAMO_DISABLE": "1"}
    probe = Path(__file__).with_name("trl_losses_probe.py")
    run([python_of("trl"), probe, folder], timeout=900, env=os.environ | quiet)
    return folder


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_are_trls(case, answers, monkeypatch):
    theirs = load_file(answers / f"{case}.trl")
    their_loss, their_advantages = theirs.pop("loss"), theirs.pop("advantages")
    learner, algorithm, groups = start(case)
    rollouts = [rollout for group in groups for rollout in group]
    ours = {id(r): value for group in groups for r, value in algorithm.advantages(group)}
    advantages = [ours.get(id(rollout), 0.0) for rollout in rollouts]
    if case.name != "distillation":
        assert advantages == pytest.approx(their_advantages.tolist(), abs=1e-5)

    update, gradients = gradients_of(learner, groups, monkeypatch, TEMPERATURE)
    assert (update.truncated_tokens > 0) == (case.noise > 1)
    # TRL divides by what has no gradient too. That is the one difference, a constant factor.
    tokens = [sum(as_row(rollout)["env_mask"]) for rollout in rollouts]
    share = len(ours) / len(rollouts)
    if algorithm.average == "tokens" and case.uninformative:
        share = sum(n for n, a in zip(tokens, advantages, strict=True) if a) / sum(tokens)
    assert (share < 1) == case.uninformative
    assert update.loss * share == pytest.approx(their_loss.item(), rel=1e-4, abs=1e-6)
    for name, expected in theirs.items():
        error = (gradients[name] * share - expected).norm()
        assert error < 1e-4 * expected.norm(), name
    assert gradients.keys() == theirs.keys() and torch.isfinite(their_loss)


def test_the_stale_batch_tells_the_clips_apart(answers):
    files = [answers / f"{Case(name, 'stale', 0.25)}.trl" for name in ("grpo", "dapo", "cispo")]
    grpo, dapo, cispo = (load_file(file)["lm_head.weight"] for file in files)
    assert min((grpo - dapo).norm(), (dapo - cispo).norm()) > 0.01 * dapo.norm()
