import weakref
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_passes import check_against_plain, random_tree, take_gradients
from tiny_models import ON_TREE, PLAIN, trainable_policy
from torch.utils._python_dispatch import TorchDispatchMode

from pentagym.models.local import kernels, memory
from pentagym.models.local.cpu import llama
from pentagym.models.local.tree import attention
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.trainer.local.micro_batches import SharedPrefix, plan_batches
from pentagym.trainer.local.passes import accumulate_gradients
from pentagym.trainer.sequences import TokenSequence


@pytest.mark.parametrize("family", [*ON_TREE, *PLAIN])
@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_logprobs_and_gradients_equal_the_plain_ones(family, full):
    policy = trainable_policy(family, full=full or family == "mamba")
    for seed, capacity in enumerate([10_000, 100]):
        check_against_plain(policy, random_tree(seed, 4 if family == "mamba" else 12), capacity)


@pytest.mark.parametrize("family", ON_TREE)
def test_frozen_norms_and_biases_count_too(family, monkeypatch):
    """In a new model they are all ones and zeros."""
    policy, fused = trainable_policy(family), []
    with torch.no_grad():
        for weight in policy.network.parameters():
            weight += (weight.ndim == 1) * 0.2 * torch.randn_like(weight)
    project = llama.project
    monkeypatch.setattr(llama, "project", lambda *a, **k: fused.append(1) or project(*a, **k))
    check_against_plain(policy, random_tree(0), 200)
    assert bool(fused) == (family in ("llama", "mistral", "mistral:sliding", "qwen2", "qwen3"))


@pytest.mark.parametrize("seed", range(2, 10))
def test_any_split_into_micro_batches_gives_the_same_gradient(seed):
    check_against_plain(
        trainable_policy("llama"), random_tree(seed, 16), Random(seed).randint(1, 200)
    )


def test_a_long_shared_prefix_is_computed_once_even_across_micro_batches():
    system, tasks = list(range(100)), [[101] * 60, [102] * 60]
    sequences = [
        TokenSequence(system + task + [sample] * 11, list(range(160, 171)), [], sample - 1.0)
        for task in tasks
        for sample in range(4)
    ]
    (shared,) = plan_batches(sequences, 25)
    assert [type(batch) for batch in shared.batches] == [SharedPrefix, SharedPrefix]
    assert check_against_plain(trainable_policy("llama"), sequences, 25) == 100 + 2 * 60 + 8 * 10


@given(st.integers(0, 10**6), st.integers(1, 400))
def test_a_plan_holds_each_sequence_once_and_keeps_to_the_capacity(seed, capacity):
    sequences, planned = random_tree(seed), []

    def visit(batches, held):
        for batch in batches:
            if isinstance(batch, SharedPrefix):
                assert batch.ids[: len(held)] == held
                visit(batch.batches, batch.ids)
                continue
            tree = TokenTree()
            for sequence in batch:
                assert sequence.inputs[: len(held)] == held
                tree.add(sequence.inputs)
            assert len(batch) == 1 or len(tree) - max(0, len(held) - capacity // 2) <= capacity
            planned.extend(batch)

    visit(plan_batches(sequences, capacity), [])
    assert sorted(map(id, planned)) == sorted(map(id, sequences))


@given(st.integers(0, 10**6), st.integers(1, 100))
def test_a_plan_holds_no_more_of_a_sequence_than_the_longest_allowed(seed, capacity):
    def visit(batches, done, held):
        for batch in batches:
            if isinstance(batch, SharedPrefix):
                assert len(batch.ids) > done
                more = 0 if batch.recomputed else len(batch.ids) - done
                visit(batch.batches, len(batch.ids), held + more)
            else:
                assert all(0 <= held + len(s.inputs) - done <= 2 * capacity for s in batch)

    visit(plan_batches(random_tree(seed), capacity, 2 * capacity), 0, 0)


class LiveTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = [each.untyped_storage() for each in args if isinstance(each, torch.Tensor)]
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and (storage := each.untyped_storage()) not in given:
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def forking(turns, length):
    """A conversation whose harness rewrites each reply, so that every turn is a branch."""
    ids = Random(0).choices(range(200), k=turns * length)
    ends = range(length, len(ids) + 1, length)
    return [TokenSequence([*ids[:end], 200, 201], [end + 1], [], 1.0) for end in ends]


@pytest.mark.parametrize(("branches", "learns", "copies"), [(8, True, 3.5), (1, False, 1.6)])
def test_a_long_conversation_takes_little_more_than_its_keys_and_values(
    branches, learns, copies, monkeypatch
):
    shape = {"head_dim": 128, "num_key_value_heads": 4, "num_hidden_layers": 3}
    monkeypatch.setitem(ON_TREE, "llama:wide", ON_TREE["llama"] | shape)
    monkeypatch.setattr(attention, "_LONG_PREFIX", 8)
    policy, sequences = trainable_policy("llama:wide"), forking(8, 50)[-branches:]
    assert llama.takes_fused(policy.network)  # its check is no part of the pass
    cached = 400 * memory.node_bytes(policy.network)
    with torch.set_grad_enabled(learns), LiveTensors() as live:
        accumulate_gradients(policy, sequences, lambda _, s: s.logprobs.sum(), 1.0, 60)
    assert 1 < live.peak / cached < copies


def test_a_pass_is_sized_by_heads_that_are_wider_than_the_model(monkeypatch):
    monkeypatch.setitem(ON_TREE, "qwen3:wide", ON_TREE["qwen3"] | {"head_dim": 32})
    policy, held = trainable_policy("qwen3:wide"), []

    def loss(_, scored):
        held.append(sum(live.sizes.values()))
        return scored.logprobs.sum()

    with LiveTensors() as live:
        sequences = [TokenSequence([n] * 21, [*range(1, 21)], [], 1.0) for n in range(5)]
        accumulate_gradients(policy, sequences, loss, 1.0, 100)
    assert 0.7 < held[0] / (100 * memory.pass_bytes(policy.network)) < 1.4


@pytest.mark.parametrize("full", [False, True])
def test_a_long_sequence_leaves_room_for_what_else_is_held(full, monkeypatch):
    network = trainable_policy("llama", full=full).network
    weights = memory.weight_bytes(network)
    monkeypatch.setattr(memory, "machine_bytes", lambda: (5 if full else 3) * weights)
    kept = memory.kept_budget() if memory.kept_room(network) else 0
    held = memory.checkpointing_threshold(network) * memory.pass_bytes(network)
    assert held > 0
    assert held + kept + (4 if full else 1.5) * weights < memory.machine_bytes()


def test_attention_past_a_prefix_takes_any_layout():
    query, keys, values = (torch.randn(1, 2, 8, rows).mT for rows in (4, 12, 12))
    actual = kernels.attend_past_prefix(query, keys, values, torch.zeros(4, 4), None)
    torch.testing.assert_close(actual, (query @ keys.mT / 8**0.5).softmax(-1) @ values)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_long_prefix_needs_no_mask(family, monkeypatch):
    monkeypatch.setattr(attention, "_LONG_PREFIX", 8)
    monkeypatch.setattr(kernels, "_ONEDNN_WEIGHT", 1)
    check_against_plain(trainable_policy(family), random_tree(0, 5), 100)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_inputs_that_just_fit_are_one_pass_as_sharded_training_assumes(family):
    sequences, passes = [TokenSequence([n] * 11, [10], [], 1.0) for n in range(7)], []

    def loss(batch, scored):
        passes.append(len(batch))
        return scored.logprobs.sum()

    accumulate_gradients(trainable_policy(family), sequences, loss, 1.0, 70)
    assert passes == [7]


@pytest.mark.parametrize("threads", [4, 6, 16])
def test_rows_that_are_split_among_threads_give_the_same_gradient(threads, monkeypatch):
    parts, real = [], attention._parts
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(attention, "_PART_ROWS", 8)
    monkeypatch.setattr(attention, "_parts", lambda *a: parts.append(real(*a)) or parts[-1])
    monkeypatch.setattr("pentagym.models.local.tree.token_tree._DEEP", 60)
    monkeypatch.setattr("pentagym.models.local.tree.token_tree._MAX_RUN", 24)
    check_against_plain(trainable_policy("llama"), random_tree(threads), 200)
    assert max(parts) > 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_onednn_gives_the_same_gradient(family, monkeypatch):
    calls, product = [], kernels._onednn
    monkeypatch.setattr(kernels, "_ONEDNN", True)
    monkeypatch.setattr(kernels, "_ONEDNN_WEIGHT", 1)
    monkeypatch.setattr(kernels, "_onednn", lambda *a: calls.append(1) or product(*a))
    policy = trainable_policy(family)
    check_against_plain(policy, random_tree(0), 200)
    check_against_plain(policy, forking(3, 50), 40)  # whose prefixes have no trained token
    assert calls


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("capacity", [10_000, 200, 40])
def test_mixed_precision_gives_nearly_the_same_gradient(family, capacity, monkeypatch):
    """The smaller capacities hold a prefix across micro-batches, and compute it again."""
    monkeypatch.setattr(llama, "NATIVE_BF16", True)
    monkeypatch.setattr(llama, "_BF16_WIDTH", 0)
    policy, found = trainable_policy(family), []
    for exact in (True, False):
        accumulate_gradients(
            policy, random_tree(0), lambda _, s: s.logprobs.sum(), 1.0, capacity, exact=exact
        )
        found.append(torch.cat([each.flatten() for each in take_gradients(policy).values()]))
    assert found[1].dtype == torch.float32
    assert 1e-4 < (found[1] - found[0]).norm() / found[0].norm() < 0.06
