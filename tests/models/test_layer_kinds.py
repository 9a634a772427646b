"""Every kind of layer on the token tree, against transformers on one sequence at a time."""

from dataclasses import replace
from random import Random

import pytest
import torch
import transformers
from plain_passes import check_against_plain, random_tree, take_gradients
from published_models import FAMILIES, checkpoint_of
from tiny_models import SHAPE, folder_of, plain_logprobs, shake

from pentagym.core.errors import InputError
from pentagym.models.local import engines, memory
from pentagym.models.local.engines import Job, PlainEngine, TreeEngine
from pentagym.models.local.policy import Policy, load_policy
from pentagym.models.local.tree import attention, support
from pentagym.models.local.tree.support import enable_tree
from pentagym.trainer.local.passes import accumulate_gradients, score
from pentagym.trainer.sequences import TokenSequence

RECURRENT = ["qwen3_5_text", "nemotron_h", "lfm2"]


def policy_of(family, full=False):
    policy = load_policy(checkpoint_of(family), lora_rank=None if full else 4, full=full)
    assert policy.on_tree
    shake(policy)
    return policy


def job_of(prompt, tokens=8, temperature=1.0, seed=0):
    return Job(list(prompt), tokens, temperature, frozenset(), Random(seed))


def finish(engine, *jobs):
    while waiting := [job for job in jobs if not job.done]:
        engine.step(waiting)


def assert_true_logprobs(policy, jobs):
    for job in jobs:
        with torch.no_grad():
            found = plain_logprobs(policy, [*job.prompt, *job.ids], job.temperature or 1.0)
        assert job.logprobs == pytest.approx(found[len(job.prompt) - 1 :].tolist(), abs=3e-4)


def play_at_random(engine, seed, count=14):
    """Jobs arrive between steps, and repeat, continue or branch anywhere off earlier ones."""
    random, jobs = Random(seed), []
    while len(jobs) < count:
        for _ in range(random.choice([0, 1, 3]) if jobs else 1):
            stem = random.choice(jobs or [job_of(range(40))])
            text = [*stem.prompt, *stem.ids]
            end = random.choice([len(stem.prompt), len(text), random.randint(1, len(text))])
            prompt = text[:end] + random.choices(range(200), k=random.choice([0, 1, 9]))
            heat = random.choice([0, 0.1, 1.0])
            jobs.append(job_of(prompt, random.randint(1, 8), heat, random.random()))
        if waiting := [job for job in jobs if not job.done]:
            engine.step(waiting)
    finish(engine, *jobs)
    return jobs


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_and_training_equal_the_plain_model(family):
    policy = policy_of(family)
    assert_true_logprobs(policy, play_at_random(TreeEngine(policy), family))
    # One micro-batch; then held prefixes, and gradient checkpointing.
    for seed, capacity in enumerate([10_000, 40]):
        check_against_plain(policy, random_tree(seed, 6), capacity)


@pytest.mark.parametrize("family", [*RECURRENT, "gpt_oss", "gemma4_text"])
def test_sinks_convolutions_and_decays_get_their_gradients_too(family):
    check_against_plain(policy_of(family, full=True), random_tree(2, 6), 100)


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.parametrize(("nodes", "states"), [(150, 100), (5000, 2), (150, 7)])
def test_few_cached_states_change_no_result(family, nodes, states, monkeypatch):
    monkeypatch.setattr(engines, "state_capacity", lambda _: states)
    monkeypatch.setattr(engines, "_FORWARD_NODES", 13)
    policy = policy_of(family)
    engine = TreeEngine(policy, nodes)
    assert_true_logprobs(policy, play_at_random(engine, states, 20))
    assert len(engine._cache._slots) <= states


def test_a_recurrent_model_computes_each_token_once_in_a_group_and_its_next_turn():
    engine = TreeEngine(policy_of("qwen3_5_text"))
    group = [job_of([*range(50), task], seed=seed) for task in (60, 61) for seed in range(4)]
    finish(engine, *group)
    turns = [job_of([*job.prompt, *job.ids, 70, 71]) for job in group]
    finish(engine, *turns, job_of([*range(50), 62]))
    assert engine.computed == len(engine._tree)
    # The fork, and the ends of 11 prompts and of 17 replies. None from within a reply.
    assert len(engine._cache._slots) == 1 + 11 + 17


def test_a_branch_with_no_kept_state_goes_back_only_to_the_last_one():
    engine = TreeEngine(policy_of("nemotron_h"))
    finish(engine, first := job_of(range(50)))
    finish(engine, job_of([*first.prompt, *first.ids[:3], 201]))
    assert engine.computed == len(engine._tree) + 3


def test_a_reply_that_crosses_the_long_rope_threshold_is_scored_as_it_was_drawn():
    policy = policy_of("phi3")
    jobs = [job_of(range(length)) for length in (10, 124, 126, 128, 140)]
    finish(TreeEngine(policy), *jobs)
    assert_true_logprobs(policy, jobs)


def test_the_plain_path_keeps_to_the_long_rope_threshold_too(monkeypatch):
    # The yardstick is a twin on the tree, whose forward pass is transformers' own.
    twin = policy_of("phi3")
    monkeypatch.setattr(support, "_mismatch", lambda *_: "it failed")
    policy = load_policy(checkpoint_of("phi3"), lora_rank=4)
    shake(policy)
    assert not policy.on_tree
    jobs = [job_of(range(length)) for length in (10, 140, 124, 126, 128, 129)]
    finish(PlainEngine(policy), *jobs)
    assert_true_logprobs(twin, jobs)
    sequences = []
    for job in jobs:
        ids = [*job.prompt, *job.ids]
        sequences.append(TokenSequence(ids, list(range(len(job.prompt), len(ids))), [], 1.0))
    for job, found in zip(jobs, score(policy, sequences, 1.0), strict=True):
        assert found.tolist() == pytest.approx(job.logprobs, abs=3e-4)
    for each in (policy, twin):
        accumulate_gradients(each, sequences, lambda _, scored: scored.logprobs.sum(), 1.0)
    torch.testing.assert_close(take_gradients(policy), take_gradients(twin), atol=3e-4, rtol=2e-3)


def test_the_cache_is_sized_by_what_each_kind_of_layer_keeps():
    network = policy_of("qwen3_5_text").network
    assert memory.node_bytes(network) == 4 * (2 * 2 * 16 + 32)  # one attention layer of three
    state = 2 * 4 * (4 * 8 * 6 + 3 * (2 * 2 * 8 + 4 * 6))
    assert memory.state_capacity(network) == memory._cache_budget(network) // 2 // state
    assert memory.state_capacity(policy_of("olmo3").network) == 0


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_pass_is_sized_with_the_experts_that_a_token_goes_through(family):
    network = policy_of(family).network
    before, experts = memory.pass_bytes(network), network.model.layers[0].mlp.experts
    network.config.num_experts_per_tok += 1
    inner = experts.down_proj[0].numel() // 32
    assert memory.pass_bytes(network) - before == 2 * 4 * (2 * 32 + 3 * inner)


def network_of(family, **options):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=50, initializer_range=0.2, pad_token_id=0, **SHAPE | options
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_the_check_at_load_crosses_a_window_of_any_length(monkeypatch):
    assert enable_tree(network := network_of("mistral", sliding_window=500)) is None
    assert network.config.sliding_window == 500

    def without_window(*args, sliding_window, **kwargs):
        return attention._attend(*args, **kwargs)

    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, attention.TREE_ATTENTION, without_window)
    assert "other logits" in enable_tree(network_of("mistral", sliding_window=500))


def test_a_window_as_long_as_the_context_keeps_no_model_off_the_tree():
    experts = {"num_local_experts": 4}  # its window is only in its mask
    assert enable_tree(network_of("phimoe", sliding_window=512, **experts)) is None
    assert "other logits" in enable_tree(network_of("phimoe", sliding_window=511, **experts))


def noisy_in_bf16(family, **options):
    """Real weights make a large difference out of bf16's rounding. Here noise stands for that."""

    def add_noise(_layer, _inputs, outputs):
        return outputs + 9 * torch.randn_like(outputs) * (outputs.dtype == torch.bfloat16)

    network = network_of(family, **options).bfloat16()
    network.get_output_embeddings().register_forward_hook(add_noise)
    return network


def test_rounding_in_bf16_keeps_no_model_off_the_tree():
    assert enable_tree(network := noisy_in_bf16("gpt_oss", num_local_experts=4, head_dim=8)) is None
    assert {weight.dtype for weight in network.parameters()} == {torch.bfloat16}
    wrong = noisy_in_bf16("phimoe", sliding_window=9, num_local_experts=4)
    assert "other logits" in enable_tree(wrong)


def test_rounding_in_bf16_has_no_model_refused_on_the_plain_path():
    network = noisy_in_bf16("bloom")
    engine = PlainEngine(Policy(network, network, None, on_tree=False))
    engine.step(jobs := [job_of(range(3, end), 1) for end in (9, 30)])
    assert all(job.done for job in jobs)


def test_a_scan_of_another_kind_takes_the_plain_path():
    network = network_of("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1)
    assert "recurrent layers" in enable_tree(network)


def plain_policy(family, **options):
    network = network_of(family, **options)
    assert enable_tree(network)
    return Policy(network, network, None, on_tree=False)


@pytest.mark.parametrize(("family", "batches"), [("rwkv", 3), ("bloom", 1)])
def test_the_plain_path_batches_only_where_that_changes_nothing(family, batches):
    engine = PlainEngine(policy := plain_policy(family))
    jobs = [job_of(range(3, end)) for end in (9, 30, 9)]
    for _ in range(batches):
        assert not all(job.done for job in jobs)
        engine.step([job for job in jobs if not job.done])
    assert_true_logprobs(policy, jobs)


def test_padding_does_not_shift_llama_4s_attention_temperature():
    sizes = {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2}
    policy = plain_policy("llama4_text", no_rope_layers=[1, 0], floor_scale=24, **sizes)
    finish(PlainEngine(policy), *(jobs := [job_of(range(3, end)) for end in (40, 13)]))
    assert_true_logprobs(policy, jobs)


def test_a_model_whose_generate_is_not_its_forward_pass_is_refused():
    with pytest.raises(InputError, match="other logits than its forward pass"):
        PlainEngine(plain_policy("roberta", is_decoder=True))


@pytest.mark.parametrize(("gigabytes", "first"), [(2, 64), (0.02, 6)])
def test_the_plain_path_batches_by_memory(gigabytes, first, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_CACHE_BYTES", gigabytes * 2**30)
    jobs = [job_of([3] * 280, 1) for _ in range(64)]
    PlainEngine(plain_policy("bloom")).step(jobs)
    assert sum(job.done for job in jobs) == first


@pytest.mark.parametrize("usual", [True, False])
def test_the_plain_path_computes_logits_in_chunks_whatever_the_model_does_to_them(
    usual, monkeypatch
):
    monkeypatch.setattr("pentagym.trainer.local.passes._HELD_LOGITS", 1)  # a large vocabulary
    policy, rows = load_policy(folder_of("bloom"), full=True), []
    head = policy.network.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: rows.append(logits[..., 0].numel()))
    if not usual:
        policy.network.register_forward_hook(
            lambda _, __, out: replace(out, logits=out.logits.sin())
        )
    sequences = random_tree(0)
    accumulate_gradients(policy, sequences, lambda _, scored: scored.logprobs.sum(), 1.0, 10_000)
    assert max(rows) == 128 < sum(len(sequence.trained) for sequence in sequences)
    policy.model.zero_grad()
    check_against_plain(policy, sequences, 10_000)
