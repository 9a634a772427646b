"""What a GPU would use, as far as a CPU can run it."""

import copy
import warnings
from collections import Counter
from dataclasses import replace
from functools import cache
from random import Random

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_passes import take_gradients
from published_models import checkpoint_of
from tiny_models import folder_of, plain_logprobs, shake, trainable_policy
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pentagym.models.local import policy as policies
from pentagym.models.local.cpu import llama
from pentagym.models.local.engines import Job, TreeEngine
from pentagym.models.local.policy import load_policy
from pentagym.models.local.tree import attention, flex, support
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.trainer.local.passes import accumulate_gradients, pick_logprobs, score
from pentagym.trainer.sequences import TokenSequence

CPU = torch.device("cpu")


def forked(seed, count=6):
    random = Random(seed)
    rows = [random.choices(range(200), k=300)]
    while len(rows) < count:
        stem = random.choice(rows)[: random.choice([0, 130, 260])]
        rows.append(stem + random.choices(range(200), k=random.randint(2, 200)))
    return rows


def sequences(rows):
    return [TokenSequence(ids, list(range(1, len(ids), 3)), [], 1.0) for ids in rows]


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(0, 299), st.sampled_from([None, 1, 40, 260]))
def test_the_sparse_mask_shows_each_node_exactly_its_ancestors(seed, start, window):
    tree = TokenTree()
    paths = [torch.tensor(tree.add(ids)) for ids in forked(seed)]
    expected = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in paths:
        causal = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        expected[path[:, None], path] |= causal.triu(1 - (window or len(path)))
    mask = flex.block_mask(tree, start, len(tree), CPU, window)

    def cells(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        blocks = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
        return blocks.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)

    partly = cells(mask.kv_num_blocks, mask.kv_indices)
    rows, keys = map(torch.arange, partly.shape)
    seen = partly & mask.mask_mod(0, 0, rows[:, None], keys)
    seen |= cells(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(seen[: len(tree) - start, : len(tree)], expected[start:])
    assert not seen[:, len(tree) :].any()


def test_the_sparse_mask_grows_with_the_branches_and_not_with_their_square():
    def blocks(branches):
        tree = TokenTree()
        for branch in range(branches):
            tree.add([0] * 256 + [branch + 1] * 256)
        return flex.block_mask(tree, 0, len(tree), CPU).to_dense().sum()

    assert [blocks(4), blocks(40)] == [3 + 4 * 7, 3 + 40 * 7]


@pytest.mark.parametrize("family", ["llama", "mistral:sliding"])
def test_a_model_on_flex_attention_gives_the_plain_logprobs(monkeypatch, family):
    """Uncompiled and forwards only: torch has no CPU kernel for its gradient."""
    policy, batch, calls = trainable_policy(family), sequences(forked(0)), []
    assert llama.takes_fused(policy.network)  # its check runs on a sampler's cache
    monkeypatch.setattr(attention, "_takes_flex", lambda *_: True)
    monkeypatch.setattr(flex, "_kernel", lambda: calls.append(1) or flex_attention)
    with warnings.catch_warnings(action="ignore"):
        found = score(policy, batch, 1.0)
    assert calls
    for sequence, logprobs in zip(batch, found, strict=True):
        expected = plain_logprobs(policy, sequence.ids)[[at - 1 for at in sequence.trained]]
        torch.testing.assert_close(logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("error", "usable"), [(0.0, True), (0.2, False)])
def test_a_flex_kernel_is_used_only_if_it_agrees_with_dense_attention(
    monkeypatch, caplog, error, usable
):
    def kernel(query, keys, values, block_mask, **options):
        nodes = torch.arange(keys.shape[2])
        mask = block_mask.mask_mod(0, 0, nodes[: query.shape[2], None], nodes)
        dense = torch.nn.functional.scaled_dot_product_attention
        return dense(query, keys, values, mask, **options) * (1 + error)

    monkeypatch.setattr(flex, "_kernel", lambda: kernel)
    works, inputs = cache(flex.works.__wrapped__), torch.ones(3, requires_grad=True)

    def layer(values):  # the first call may come from a layer that is computed again
        assert works(CPU, torch.float32, 4, 2, 16) is usable
        return values.exp().sum()

    checkpoint(layer, inputs, use_reentrant=False).backward()
    torch.testing.assert_close(inputs.grad, inputs.exp())
    assert ("Training without FlexAttention" in caplog.text) is not usable


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_bf16_keeps_the_logits_and_the_adapter_in_fp32(monkeypatch, family):
    batch = sequences(forked(1, 2))
    exact = score(trainable_policy(family), batch, 1.0)
    monkeypatch.setattr(policies, "_fast_in_bf16", lambda _: True)
    policy, logits = trainable_policy(family), []
    assert policy.network.get_input_embeddings().weight.dtype == torch.bfloat16
    policy.network.get_output_embeddings().register_forward_hook(lambda *a: logits.append(a[2]))
    assert (torch.cat(score(policy, batch, 1.0)) - torch.cat(exact)).abs().mean() < 0.05
    assert not torch.equal(logits[0], logits[0].bfloat16().float())
    accumulate_gradients(policy, batch, lambda _, scored: scored.logprobs.sum(), 1.0)
    for weight in policy.trainable().values():
        assert weight.grad.dtype == torch.float32
        assert weight.grad.any()


def test_flex_attention_is_compiled_with_only_what_the_oldest_torch_takes(monkeypatch):
    def compile_in_2_8(model, *, fullgraph=False, dynamic=None, backend=None, mode=None):
        return lambda: (fullgraph, torch._dynamo.config.recompile_limit)

    monkeypatch.setattr(torch, "compile", compile_in_2_8)
    assert flex._kernel.__wrapped__()() == (True, 256)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(policies, "_fast_in_bf16", lambda _: True)


def gradient(policy, batch, capacity=None):
    accumulate_gradients(policy, batch, lambda _, scored: scored.logprobs.sum(), 1.0, capacity)
    return torch.cat([each.flatten() for each in take_gradients(policy).values()])


def sampled(policy, engine=None):
    engine = engine or TreeEngine(policy)
    jobs = [Job([3, 4, 5, n], 6, 1.0, frozenset(), Random(n)) for n in range(3)]
    while waiting := [job for job in jobs if not job.done]:
        engine.step(waiting)
    batch = [TokenSequence([*j.prompt, *j.ids], list(range(4, 10)), j.logprobs, 1.0) for j in jobs]
    return batch, torch.tensor([job.logprobs for job in jobs]).flatten()


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("family", ["llama:tied", "qwen3_5", "gemma4", "gpt_oss"])
def test_training_in_full_computes_in_bf16_and_keeps_fp32_weights(family, tmp_path):
    name = folder_of(family) if ":" in family else checkpoint_of(family)
    batch = [TokenSequence([3, 4, 5, *range(n, n + 20)], [8, 15, 22], [], 1.0) for n in (9, 50)]
    policy, in_bf16, types = load_policy(name, full=True), load_policy(name), set()
    assert policy.mixed
    exact = gradient(replace(in_bf16, model=in_bf16.model.requires_grad_()), batch)
    policy.network.get_decoder().layers[0].register_forward_hook(
        lambda *seen: types.add(seen[2][0].dtype)
    )
    tolerance = 0.2 if family == "gemma4" else 0.05  # it scales embeddings before they are rounded
    for capacity in (None, 8):  # the second has gradient checkpointing
        found = gradient(policy, batch, capacity)
        assert found.dtype == torch.float32
        assert (found - exact).norm() < tolerance * exact.norm()
    batch, logprobs = sampled(policy)
    assert (torch.cat(score(policy, batch, 1.0)) - logprobs).abs().mean() < 0.05
    assert types == {torch.bfloat16}
    policy.save(tmp_path)
    saved = load_policy(str(tmp_path), full=True).network.state_dict()
    torch.testing.assert_close(saved, policy.network.state_dict(), atol=0, rtol=0)


class WeightWork(TorchDispatchMode):
    """Counts the operators that make a tensor at least as large as the weight that they read."""

    def __init__(self, weights):
        super().__init__()
        self.counts, self._storages = Counter(), {w.untyped_storage().data_ptr() for w in weights}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in args:
            if isinstance(each, torch.Tensor) and self._holds(each) and each.ndim > 1:
                made = isinstance(result, torch.Tensor) and not self._holds(result)
                if made and result.shape == each.shape:
                    self.counts[func.__name__] += 1
        return result

    def _holds(self, tensor):
        dense = tensor.layout == torch.strided
        return dense and tensor.untyped_storage().data_ptr() in self._storages


def with_expert_adapters(folder):
    network = load_policy(checkpoint_of("qwen3_moe"), full=True).network
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets)
    config.init_lora_weights = False
    torch.manual_seed(0)
    peft.get_peft_model(copy.deepcopy(network), config).save_pretrained(folder)
    return str(folder)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_adapted_experts_pass_the_trial_in_fp32(tmp_path, monkeypatch):
    """In bf16 a near tie may route a token elsewhere, and then that trial decides."""
    trial = support._mismatch
    monkeypatch.setattr(support, "_mismatch", lambda *a: "a tie" if a[2] > 0.01 else trial(*a))
    assert load_policy(with_expert_adapters(tmp_path), lora_rank=4).on_tree


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("kind", ["lora", "full", "experts"])
def test_a_decode_step_neither_casts_nor_rebuilds_a_weight(kind, tmp_path):
    name = with_expert_adapters(tmp_path) if kind == "experts" else folder_of("qwen3")
    policy = load_policy(name, lora_rank=None if kind == "full" else 4, full=kind == "full")
    engine, job = TreeEngine(policy), Job([3, 4, 5], 9, 1.0, frozenset(), Random(0))
    counts = []
    for _ in range(3):
        with WeightWork(policy.model.parameters()) as work:
            engine.step([job])
        counts.append(work.counts)
    assert counts[0].total() >= 8
    assert counts[1:] == [{}, {}]

    before = torch.cat(score(policy, (batch := sampled(policy, engine)[0]), 1.0))
    for seed in range(9):
        shake(policy, seed)
    assert (torch.cat(score(policy, batch, 1.0)) - before).abs().mean() > 0.15
    batch, logprobs = sampled(policy, engine)
    assert (torch.cat(score(policy, batch, 1.0)) - logprobs).abs().mean() < 0.05


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_model_that_only_samples_holds_its_adapted_experts_once(tmp_path):
    name, batch = with_expert_adapters(tmp_path), sequences([list(range(3, 30))])
    policy = load_policy(name)
    (expected,), (found,) = (score(p, batch, 1.0) for p in (load_policy(name, lora_rank=4), policy))
    assert (found - expected).abs().mean() < 0.05
    assert policy.network.model.layers[0].mlp.experts.merged


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_a_sequence_too_long_for_memory_keeps_few_activations(family):
    policy, batch = trainable_policy(family), sequences(forked(2, 1))

    def kept(capacity):
        sizes, before_backward = [], []

        def loss(_, scored):
            before_backward.append(sum(sizes))
            return scored.logprobs.sum()

        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            accumulate_gradients(policy, batch, loss, 1.0, capacity)
        return before_backward[0]

    assert kept(30) < kept(1000) / 3


@pytest.mark.parametrize("bonus", [False, True])
def test_entropy_and_its_gradient_equal_the_plain_expression(bonus):
    torch.manual_seed(0)
    logits = torch.randn(7, 50, requires_grad=True)
    rows, tokens = torch.tensor([0, 3, 3, 6]), torch.tensor([1, 2, 2, 49])
    weights = torch.randn(2, 4)
    found = torch.stack(pick_logprobs(logits * 1, rows, tokens, 0.7, bonus))
    plain = torch.log_softmax(logits / 0.7, -1)
    entropy = -(plain.exp() * plain).sum(-1)[rows]
    expected = torch.stack([plain[rows, tokens], entropy if bonus else entropy.detach()])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, logits, weights) for x in (found, expected))
    )
