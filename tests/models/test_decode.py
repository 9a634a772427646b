"""Decode steps on the token tree."""

from random import Random

import pytest
import torch
from plain_passes import play, random_tree
from tiny_models import plain_logprobs, trainable_policy
from torch.utils._python_dispatch import TorchDispatchMode

from pentagym.models.local import kernels
from pentagym.models.local.engines import Job, TreeEngine
from pentagym.models.local.tree import decode
from pentagym.models.local.tree.decode import PathTable
from pentagym.models.local.tree.token_tree import TokenTree


def assert_true_logprobs(policy, jobs):
    for job in jobs:
        expected = plain_logprobs(policy, [*job.prompt, *job.ids], 1.0)[len(job.prompt) - 1 :]
        assert job.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("fixed", [False, True])
def test_each_row_sees_exactly_its_own_path(seed, fixed, monkeypatch):
    random, tree, table = Random(seed), TokenTree(), PathTable(torch.device("cpu"))
    monkeypatch.setattr(decode, "_CPU_COST", random.choice([0, 500, 10**9]))
    monkeypatch.setattr(decode, "_GPU_KEYS", random.choice([300, 10**6]))
    monkeypatch.setattr(decode, "_FEWEST_PAIRS", random.choice([0, 200, 10**6]))
    waiting, paths = [tree.add(each.ids) for each in random_tree(seed)], {}
    for step in range(6):
        paths = {key: path for key, path in paths.items() if random.random() < 0.8}
        paths |= {(step, n): waiting.pop() for n in range(2)}
        for path in paths.values():
            tree.extend(path, 1000 + len(tree))
        table.advance(paths)
        window, seen = random.choice([None, 1, 7, 100]), []
        for block in table.step(paths, fixed=fixed).blocks(window):
            shared, own = block.nodes
            for mask, nodes in zip(block.mask[:, 0], own.view(block.rows, -1), strict=True):
                seen.append(torch.cat([shared, nodes])[mask == 0].tolist())
        assert seen[: len(paths)] == [list(path[-(window or 10**6) :]) for path in paths.values()]


@pytest.mark.parametrize("family", ["llama", "mistral:sliding", "gpt2", "gemma2"])
@pytest.mark.parametrize(("graphs", "pairs"), [(False, 0), (False, 10**6), (True, 0)])
def test_jobs_that_come_and_go_get_the_plain_logprobs(family, graphs, pairs, monkeypatch):
    monkeypatch.setattr(decode, "_FEWEST_PAIRS", pairs)
    monkeypatch.setattr("pentagym.models.local.tree.cache._FIRST_SIZE", 4)
    policy = trainable_policy(family)
    assert_true_logprobs(policy, play(TreeEngine(policy, 500, graphs=graphs), 1))


def test_rows_that_share_a_long_prefix_read_it_once_and_copy_no_keys():
    def shapes(shared):
        tree, table = TokenTree(), PathTable(torch.device("cpu"))
        paths = {n: tree.add([*range(shared), *[1000 + n] * 40]) for n in range(8)}
        table.advance(paths)
        return [(s.rows, s.shared, s.own, s.sparse) for s in table.step(paths, fixed=False).shapes]

    assert shapes(600) == [(8, 600, 40, True)]
    assert shapes(30) == [(8, 0, 70, True)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def shape(each):
            if isinstance(each, list | tuple):
                return [*map(shape, each)]
            return (each.shape, each.stride()) if isinstance(each, torch.Tensor) else each

        self.calls.append((str(operator), shape(args)))
        return operator(*args, **(kwargs or {}))


def test_padded_steps_issue_the_same_operators_and_read_nothing_back():
    """That is what lets a CUDA graph of one stand for the next."""
    engine, steps = TreeEngine(trainable_policy("gemma2"), graphs=True), []
    stack = engine._decoder.stack

    def recorded(*arguments):
        with Recording() as recording:
            hidden = stack(*arguments)
        steps.append(recording.calls)
        return hidden

    engine._decoder.stack = recorded
    jobs = [Job([*range(9), n], 3 + n, 1.0, frozenset(), Random(n)) for n in range(4)]
    while running := [job for job in jobs if not job.done]:
        engine.step(running)
    assert len(steps) == 6 and all(calls == steps[1] for calls in steps[2:])
    waits = ("local_scalar", "aten.item", "is_nonzero", "lift_fresh", "nonzero")
    assert not [name for name, _ in steps[1] if any(word in name for word in waits)]


@pytest.mark.skipif(not kernels._PACKS, reason="torch has no FBGEMM here")
def test_only_weights_that_lose_nothing_are_packed(monkeypatch):
    monkeypatch.setattr(kernels, "_PACKED_WEIGHT", 0)
    weight = torch.randn(40, 24, generator=torch.Generator().manual_seed(0))
    assert kernels.packed(weight) is None
    assert kernels.packed(weight.bfloat16().float() * 2**20) is None
    policy = trainable_policy("qwen2")
    for each in policy.network.parameters():
        each.data = each.data if each.requires_grad else each.data.bfloat16().float()
    engine = TreeEngine(policy)
    assert_true_logprobs(policy, play(engine, 0, 4))
    assert sum(bool(linear._packed) for linear in engine._decoder._linears) >= 9
