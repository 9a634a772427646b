import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from made_rollouts import Learner, gradients_of, make_groups
from tiny_models import folder_of, plain_logprobs, shake, trainable_policy
from typer.testing import CliRunner

import pentagym as pg
from pentagym.cli import app
from pentagym.core.rollout import Tokens, Turn
from pentagym.models.local.policy import load_policy
from pentagym.trainer import algorithms
from pentagym.trainer.algorithms import GRPO, PRESETS, choose_algorithm
from pentagym.trainer.local import checkpoints, replica
from pentagym.trainer.sequences import sequences_of


def group_of(rewards):
    return [pg.Rollout(pg.Task("t"), score=None if r is None else pg.Score(r)) for r in rewards]


def advantages(name, rewards):
    return [value for _, value in PRESETS[name].advantages(group_of(rewards))]


def sequences(groups):
    scored = [rollout for group in groups for rollout in group if rollout.score]
    return [sequence for rollout in scored for sequence in sequences_of(rollout, 1.0)]


def trained_logprobs(policy, groups):
    parts = [plain_logprobs(policy, s.ids)[[at - 1 for at in s.trained]] for s in sequences(groups)]
    return torch.cat(parts)


def assert_gradient(policy, found, loss):
    weights = policy.trainable()
    expected = dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "best", "rest"), [("grpo", 1.5, -0.5), ("dr-grpo", 0.75, -0.25), ("rloo", 1, -1 / 3)]
)
def test_advantages_leave_failures_out(name, best, rest):
    assert advantages(name, [1, 0, None, 0, 0]) == pytest.approx([best, *[rest] * 3], abs=1e-3)


@pytest.mark.parametrize("rewards", [[0.3, 0.1 + 0.2], [None, None], [1, None], [1, None, 1], []])
def test_a_group_with_nothing_to_compare_informs_only_a_distillation(rewards):
    group = group_of(rewards)
    informed = [name for name, each in PRESETS.items() if each.informative(each.advantages(group))]
    assert informed == (["distillation"] if any(rewards) else [])


@pytest.mark.parametrize(
    ("name", "stale", "expected"),
    [
        ("grpo", True, [-1, 0, 0, 1.25, 0, 3]),
        ("dapo", True, [-1, -1.25, 0, 1.25, 0, 3]),
        ("cispo", True, [-1, -1.25, -3, 1.25, 0.5, 3]),
        ("grpo", False, [-1, -1.25, -3, 1.25, 0.5, 3]),
    ],
)
def test_each_tokens_gradient_is_its_truncated_ratio_unless_clipped(name, stale, expected):
    logprobs = torch.tensor([1, 1.25, 50, 1.25, 0.5, 50]).log().requires_grad_()
    old, weights = algorithms.importance(logprobs, torch.zeros(6), torch.full([6], stale))
    pushes = torch.tensor([1.0, 1, 1, -1, -1, -1])
    (weights * PRESETS[name].loss(logprobs, old, pushes)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx(expected)


def test_a_long_stale_sequence_cannot_blow_rloo_up():
    logprobs = torch.full([500], math.log(2), requires_grad=True)
    algorithms.rloo(logprobs, torch.zeros(500), -torch.ones(500)).mean().backward()
    assert logprobs.grad.tolist() == pytest.approx([3] * 500, rel=1e-3)


def test_the_default_is_the_token_mean_of_the_policy_gradient(monkeypatch):
    policy = trainable_policy("llama")
    groups = make_groups(policy, [[1, 0, None, 3], [2, 2]])
    update, found = gradients_of(learner := Learner(policy, 1e-3), groups, monkeypatch)
    pairs = zip(sequences(groups[:1]), advantages("grpo", [1, 0, 3]), strict=True)
    pushes = torch.tensor([value for sequence, value in pairs for _ in sequence.trained])
    assert_gradient(policy, found, -(pushes * trained_logprobs(policy, groups[:1])).mean())
    assert (learner.informative(groups), update.stale_tokens, update.kl) == ([True, False], 0, None)
    assert update.logprob_gap < 1e-5


def test_staleness_is_read_from_each_turn_of_a_branching_rollout(monkeypatch):
    def turn(parent, reply, version):
        tokens = Tokens([9], reply, [-40.0 if version == 0 else -5.0] * len(reply), version)
        return Turn(parent, (), pg.Message("assistant", ""), tokens=tokens)

    def spy(logprobs, old, advantages):
        seen.append(((logprobs - old).exp().round() == 3).tolist())
        return logprobs

    # Turn 3 continues turn 1, so it is trained in another order than it was sampled in.
    turns = [turn(None, [5], 0), turn(0, [6, 7], 1), turn(0, [8, 8, 8], 0), turn(1, [4], 0)]
    policy, seen = trainable_policy("llama"), []
    learner = Learner(policy, 1e-3, choose_algorithm(advantage=lambda group: [1], loss=spy))
    update = learner.update([[pg.Rollout(pg.Task("t"), turns=turns, score=pg.Score(1))]], 1.0)
    assert sorted(seen) == [[False, False, True], [True] * 4]
    assert update.stale_tokens == 5 / 7 <= update.truncated_tokens
    assert update.logprob_gap < 10  # the stale tokens' is over 30


@pytest.mark.parametrize("start", ["new adapter", "full", "continued adapter"])
def test_kl_is_to_the_model_that_training_began_with_even_after_resuming(start, tmp_path):
    name = folder_of("llama")
    if start == "continued adapter":
        trainable_policy("llama").save(tmp_path / "sft")
        name = str(tmp_path / "sft")

    def begin():
        policy = load_policy(name, lora_rank=None if start == "full" else 4, full=start == "full")
        return policy, Learner(policy, 1e-2, choose_algorithm(kl=0.1))

    policy, learner = begin()
    assert learner.update(make_groups(policy), 1.0).kl == pytest.approx(0, abs=1e-7)
    learner.save(tmp_path, 1)
    policy, learner = begin()
    learner.load(tmp_path)
    groups = make_groups(policy, [[1, 1, 1]])
    gap = (trained_logprobs(load_policy(name), groups) - trained_logprobs(policy, groups)).detach()
    update = learner.update(groups, 1.0)
    assert update.kl == pytest.approx((gap.exp() - gap - 1).mean().item(), rel=1e-3)
    assert update.kl > 1e-3 and update.gradient_norm > 0 and update.logprob_gap < 1e-5


def test_the_entropy_bonus_raises_entropy_where_rewards_say_nothing():
    policy = trainable_policy("llama")
    learner = Learner(policy, 1e-3, choose_algorithm(entropy=0.1))
    first, second = (learner.update(make_groups(policy, [[1, 1]]), 1.0) for _ in range(2))
    assert first.loss == pytest.approx(-0.1 * first.entropy) and second.entropy > first.entropy


def test_distillation_follows_the_teacher_and_not_the_rewards(monkeypatch):
    policy, teacher = trainable_policy("llama"), load_policy(folder_of("gpt2"))
    groups = make_groups(policy)
    learner = Learner(policy, 1e-3, choose_algorithm("distillation"), teacher)
    update, found = gradients_of(learner, groups, monkeypatch)
    own = trained_logprobs(policy, groups)
    gap = (own - trained_logprobs(teacher, groups)).detach()
    assert_gradient(policy, found, (gap * own).mean())
    assert update.teacher_kl == pytest.approx(gap.mean().item(), 1e-3)
    assert all(learner.informative(groups))


def test_a_teacher_that_cannot_score_the_models_ids_is_refused(monkeypatch):
    policy, teacher = trainable_policy("llama"), load_policy(folder_of("llama"))
    teacher.network.config.max_position_embeddings = 8
    with pytest.raises(pg.RunError, match="the teacher's context is 8"):
        Learner(policy, 1e-3, GRPO, teacher).update(make_groups(policy), 1.0)
    ids = teacher.tokenizer.get_vocab()
    swapped = ids | {"a": ids["b"], "b": ids["a"]}
    monkeypatch.setattr(type(teacher.tokenizer), "get_vocab", lambda t: getattr(t, "ids", ids))
    teacher.tokenizer.ids = swapped
    with pytest.raises(pg.InputError, match=f"same tokenizer. But 'a' is {ids['a']} to the model"):
        Learner(policy, 1e-3, GRPO, teacher)


OWN = """
def by_rank(group):
    return [sum(other.reward < rollout.reward for other in group) for rollout in group]

def reinforce(logprobs, old, advantages):
    return -advantages * logprobs
"""


@pytest.mark.parametrize("saved", [OWN.encode(), OWN.replace("\n", "\r\n").encode("utf-8-sig")])
def test_users_own_functions_from_a_file(saved, tmp_path, monkeypatch):
    def choose():
        return choose_algorithm(advantage=f"{file}:by_rank", loss=f"{file}:reinforce")

    (file := tmp_path / "own.py").write_bytes(saved)
    policy, described = trainable_policy("llama"), choose().describe()
    groups = make_groups(policy, [[5, None, 7]])
    _, found = gradients_of(Learner(policy, 1e-3, choose()), groups, monkeypatch)
    assert_gradient(policy, found, -trained_logprobs(policy, [groups[0][2:]]).mean())
    file.write_text(OWN.replace("-advantages", "-2 * advantages"))
    changed = {key for key, value in choose().describe().items() if value != described[key]}
    assert changed == {"loss"}


def test_the_manuals_example_trains_from_the_command_line(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/algorithms.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    Path("env.py").write_text(
        "import pentagym as pg\nenv = pg.Environment(['a'], reward=lambda r: r.sample)"
    )
    words = ["train", "env.py", "--model", folder_of("llama"), "--out=run", "--steps=1"]
    words += ["--tasks-per-step=1", "--samples=3", "--max-tokens=3", "--advantage=mine.py:beats"]
    result = CliRunner().invoke(app, [*words, "--loss=mine.py:reinforce"])
    assert result.exit_code == 0, result.output
    assert json.loads(Path("run/metrics.jsonl").read_text())["gradient_norm"] > 0
    refused = CliRunner().invoke(app, words)
    assert refused.exit_code == 2 and "loss was 'reinforce" in refused.output


def test_a_runs_identity_holds_the_preset_and_what_differs_from_it():
    assert choose_algorithm() == GRPO and GRPO.describe() == {"algorithm": "grpo"}
    assert choose_algorithm("Dr_GRPO", kl=1).describe() == {"algorithm": "dr-grpo", "kl": 1}
    assert [name for name, preset in PRESETS.items() if preset.resamples] == ["dapo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "ppo"}, "Choose from: grpo, dr-grpo"),
        ({"loss": "mine"}, "as file.py:name"),
        ({"loss": "absent.py:loss"}, "no file absent.py"),
        ({"loss": "own.py:lost"}, "own.py has no lost"),
        ({"loss": "broken.py:loss"}, "Cannot load broken.py:loss: ZeroDivisionError"),
        ({"loss": "own.py:by_rank"}, r"function of \(logprobs, old, advantages\)"),
        ({"advantage": 3}, r"function of \(group\), not 3"),
        ({"advantage": lambda group: [1]}, "for each of the 4 rollouts"),
        ({"advantage": lambda group: [math.inf] * 4}, "a finite number"),
        ({"advantage": lambda group: group[9]}, "advantage function failed: IndexError"),
        ({"loss": lambda logprobs, old, a: logprobs.sum()}, r"each token.*not shape \[\]"),
        ({"loss": lambda logprobs, old, a: None}, "each token.*not None"),
        ({"loss": lambda logprobs, old, a: old * a}, "has no gradient"),
    ],
)
def test_mistakes_are_named(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(pg.InputError, match=message):
        algorithm, policy = choose_algorithm(**options), trainable_policy("llama")
        Learner(policy, 1e-3, algorithm).update(make_groups(policy, [[0, 1, 2, 3]]), 1.0)


def short_of_memory(monkeypatch, most):
    """A real allocation fails, after a first micro-batch has left its gradient."""
    real, tried = replica.accumulate_gradients, []

    def run(policy, sequences, loss, temperature, capacity, **options):
        if torch.is_grad_enabled():
            tried.append(capacity)
            if (capacity or math.inf) > most:
                real(policy, sequences[:1], loss, temperature, capacity, **options)
                torch.empty(2**60, dtype=torch.uint8)
        return real(policy, sequences, loss, temperature, capacity, **options)

    monkeypatch.setattr(replica, "accumulate_gradients", run)
    return tried


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_out_of_memory_halves_the_micro_batches_and_gives_the_same_update(name, monkeypatch):
    policy = trainable_policy("llama")
    learner = Learner(policy, 1e-3, choose_algorithm(name, kl=0.1, entropy=0.1))
    shake(policy, 1)
    groups = make_groups(policy, noise=0.1, age=1)
    expected, gradients = gradients_of(learner, groups, monkeypatch)
    tried = short_of_memory(monkeypatch, 40)
    update, found = gradients_of(learner, groups, monkeypatch)
    torch.testing.assert_close(found, gradients, atol=1e-5, rtol=1e-3)
    assert update.computed > expected.computed
    for key, value in vars(replace(expected, computed=update.computed)).items():
        assert getattr(update, key) == (value and pytest.approx(value, rel=1e-4))
    assert tried[0] is None and tried[-1] == tried[-2] // 2
    learner.update(groups, 1.0)
    assert tried[-1] == tried[-2]  # the size that worked is kept


def test_a_sequence_that_never_fits_is_an_error(monkeypatch):
    policy = trainable_policy("llama")
    short_of_memory(monkeypatch, 0)
    with pytest.raises(pg.RunError, match="out of memory, even with one sequence"):
        Learner(policy, 1e-3).update(make_groups(policy), 1.0)
    assert policy.version == 1


def test_a_good_checkpoint_is_not_called_damaged_for_want_of_memory(tmp_path, monkeypatch):
    learner = Learner(trainable_policy("llama"), 1e-3)
    learner.save(tmp_path, 1)

    def load(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(checkpoints, "_restore", load)
    with pytest.raises(pg.RunError, match="out of memory"):
        learner.load(tmp_path)
