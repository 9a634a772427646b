"""The activations that sampling leaves, and the backward pass that starts from them."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from plain_passes import check_against_plain, play, sequences_of, take_gradients
from tiny_models import shake, trainable_policy

from pentagym.models.local import engines, kernels, memory
from pentagym.models.local.cpu import backward, llama
from pentagym.models.local.engines import TreeEngine
from pentagym.trainer.local.micro_batches import logit_batches
from pentagym.trainer.local.passes import accumulate_gradients
from pentagym.trainer.sequences import TokenSequence


def uneven_policy(family):
    """New models have no biases and norms of 1, which would hide a mistake with either."""
    policy, generator = trainable_policy(family), torch.Generator().manual_seed(0)
    for weight in policy.network.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return policy


@pytest.fixture
def two_threads(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(backward, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(backward, "_MOST_ROWS", 30)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def make_room(monkeypatch, nodes, spare):
    """For the residual states of so many nodes, and the projections of `spare` more."""

    def room(network):
        own = memory.kept_room(network)
        return own._replace(size=nodes * own.residuals + spare * own.projections + 3)

    monkeypatch.setattr(engines, "kept_room", room)


def layers_computed(monkeypatch):
    computed, attention = set(), llama._attention

    def noting(layer, *rest):
        computed.add(layer.self_attn.layer_idx)
        return attention(layer, *rest)

    monkeypatch.setattr(llama, "_attention", noting)
    return computed


@pytest.mark.parametrize(
    ("family", "room", "capacity", "whole"),
    [
        ("llama", (1000, 1000), 10_000, True),
        ("llama:biased", (400, 1), 10_000, True),
        ("qwen3:mixed", (400, 60), 10, True),
        ("mistral:sliding", (1000, 1000), 150, True),
        ("qwen2", (130, 1), 150, False),
        ("llama", (1, 1), 150, False),
    ],
)
def test_kept_activations_give_the_plain_gradient(family, room, capacity, whole, monkeypatch):
    make_room(monkeypatch, *room)
    policy = uneven_policy(family)
    engine = TreeEngine(policy, keep_activations=True)
    play(engine, 5, 2)  # an earlier step, whose memory is used again
    shake(policy, seed=1)
    sequences, computed = sequences_of(play(engine, 2, 5)), layers_computed(monkeypatch)
    llama.takes_fused(policy.network)
    computed.clear()
    check_against_plain(policy, sequences, capacity, kept=engine.take_activations())
    assert (computed == {policy.network.config.num_hidden_layers - 1}) == whole


@pytest.mark.parametrize("seed", range(4))
def test_threads_give_the_plain_gradient_of_any_sequences(seed, two_threads, monkeypatch):
    """Some of those that were sampled, one of them twice, and one that was not."""
    random, policy = Random(seed), uneven_policy("qwen3:mixed")
    monkeypatch.setattr(backward, "_TILE_ROWS", random.choice([1, 7, 64]))
    monkeypatch.setattr(backward, "CPU_OVERHEAD", random.choice([0, 10**9]))
    make_room(monkeypatch, random.randint(200, 400), random.randint(1, 100))
    engine = TreeEngine(policy, keep_activations=True)
    sequences = random.sample(sequences_of(play(engine, seed, 5)), 3)
    sequences.append(TokenSequence([*sequences[0].ids, 5, 6], [3, len(sequences[0].ids)], [], 1.0))
    check_against_plain(policy, [*sequences, sequences[1]], 100, kept=engine.take_activations())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
def test_the_products_for_avx512_give_the_plain_gradient(two_threads, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN", True)
    monkeypatch.setattr(kernels, "_ONEDNN_WEIGHT", 0)
    policy = uneven_policy("llama:biased")
    engine = TreeEngine(policy, keep_activations=True)
    sequences = sequences_of(play(engine, 2, 3))
    check_against_plain(policy, sequences, 100, kept=engine.take_activations())


def test_threads_repeat_a_gradient_exactly_and_leave_the_thread_count(two_threads):
    policy = trainable_policy("llama:biased")
    engine, found = TreeEngine(policy, keep_activations=True), []
    sequences, kept = sequences_of(play(engine, 2, 4)), engine.take_activations()
    for _ in range(2):
        accumulate_gradients(policy, sequences, lambda _, s: s.logprobs.sum(), 1.0, kept=kept)
        found.append(take_gradients(policy))
    torch.testing.assert_close(*found, atol=0, rtol=0)
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_both_kinds_of_activation_fit_the_budget(monkeypatch):
    policy = trainable_policy("qwen3:mixed")
    monkeypatch.setattr(memory, "kept_budget", lambda: 500_000)
    engine = TreeEngine(policy, keep_activations=True)
    play(engine, 0, 1)
    sizes = [residuals.untyped_storage().nbytes() for residuals, _ in engine._stores.values()]
    assert 499_000 < sum(sizes) <= 500_000


def test_logits_come_in_batches_of_trained_tokens():
    sequences = [TokenSequence([0] * 99, [*range(1, n + 1)], [], 1.0) for n in (3, 4, 20, 5, 5, 1)]
    sizes = [[len(each.trained) for each in batch] for batch in logit_batches(sequences, 10)]
    assert sizes == [[3, 4], [20], [5, 5], [1]]


def test_nothing_is_kept_of_older_weights_or_of_greedy_replies():
    policy = trainable_policy("llama")
    engine = TreeEngine(policy, keep_activations=True)
    prompt = play(engine, 0, 2, temperature=0)[0].prompt
    assert not engine.take_activations().has(prompt[:1])
    play(engine, 0, 2)
    shake(policy)
    assert engine.take_activations() is None


def test_nothing_is_kept_of_a_step_that_failed(monkeypatch):
    """With --overlap, an update may come before the sampler is released."""
    policy = trainable_policy("llama")
    engine = TreeEngine(policy, keep_activations=True)
    sequences = sequences_of(play(engine, 2, 2))
    shake(policy, seed=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pentagym.models.local.tree.attention._attend_block", lambda *_, **__: 1 / 0)
        play(engine, 2, 2)
    check_against_plain(policy, sequences, 10_000, kept=engine.take_activations())
