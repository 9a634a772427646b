"""Real processes over gloo, on loopback. They are forked, to save importing torch in each."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
from dataclasses import asdict
from random import Random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from inference_server import InferenceServer
from made_rollouts import REWARDS, Learner, make_groups
from published_models import FAMILIES, checkpoint_of
from safetensors.torch import load_file, save_file
from tiny_models import folder_of, shake, trainable_policy

import pentagym as pg
from pentagym.models.local.policy import load_policy
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.trainer.algorithms import CrossEntropy, choose_algorithm
from pentagym.trainer.backend import join_devices
from pentagym.trainer.local import backend, distributed, replica
from pentagym.trainer.local.micro_batches import balance, pack
from pentagym.trainer.sequences import TokenSequence, sequences_of

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def launch(work, folder, *, fsdp, count=2):
    """The exit statuses. `work` runs on rank 0; an error of ours goes to error.txt."""

    def process(rank):
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        os.environ.update(LOCAL_WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME=loopback)
        os.environ.update(ACCELERATE_USE_FSDP=str(fsdp), CUDA_VISIBLE_DEVICES="")
        # A file, since the usual store listens on every interface.
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        join_devices()
        try:
            work()
        except (pg.RunError, pg.InputError) as error:
            (folder / "error.txt").write_text(str(error))
            raise SystemExit(1) from None
        finally:
            backend.process_group.shut_down()  # a forked process runs nothing at exit

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=process, args=(rank,)) for rank in range(count)]
    for one in processes:
        one.start()
    for one in processes:
        one.join(120)
    statuses = [one.exitcode for one in processes]
    for one in processes:
        one.kill()
    return statuses


def train_steps(folder, family, full, steps):
    """RL steps with every term on, one with too few sequences to share, and a supervised step."""
    folder.mkdir(exist_ok=True)
    if family in FAMILIES:
        shake(policy := load_policy(checkpoint_of(family), lora_rank=4))
    else:
        policy = trainable_policy(family, full=full)
    teacher = load_policy(folder_of("qwen2"))
    algorithm = choose_algorithm("dapo", kl=0.1, entropy=0.01)
    learner = Learner(policy, 1e-3, algorithm, teacher)
    rows = []
    for step in range(learner.load(folder), steps):
        rewards = [[1]] if step == 1 else REWARDS
        groups = make_groups(policy, rewards, noise=0.1, age=step % 2, seed=step)
        if step == 2:
            sequences = [s for r in groups[0] for s in sequences_of(r, 1)]
            rows.append(
                asdict(asyncio.run(learner.backend.update(sequences, CrossEntropy(), 5e-4)))
            )
        else:
            rows.append(asdict(learner.update(groups, 1.0)))
    learner.save(folder, steps)
    save_file({n: w.detach() for n, w in policy.trainable().items()}, folder / "sampled_from")
    with (folder / "rows").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def assert_same_training(one, other, slack=1):
    ours, theirs = (load_file(f / "checkpoints/step-000004.safetensors") for f in (one, other))
    assert ours.keys() == theirs.keys() and ours["version"] == theirs["version"]
    for name, sampled_from in load_file(other / "sampled_from").items():
        assert torch.equal(sampled_from, theirs[f"weight/{name}"])
        # Adam makes a step of full size out of a gradient that is only rounding.
        real = ours[f"exp_avg_sq/{name}"] > 1e-14
        for kind, floor in {"weight": 2e-5, "exp_avg": 1e-6, "exp_avg_sq": 1e-9, "step": 0}.items():
            a, b = (t[f"{kind}/{name}"] * (real if kind == "weight" else 1) for t in (ours, theirs))
            torch.testing.assert_close(
                a, b, rtol=0 if kind == "weight" else 1e-3, atol=floor * slack
            )
    ours, theirs = (map(json.loads, (f / "rows").read_text().splitlines()) for f in (one, other))
    for row, again in zip(ours, theirs, strict=True):
        for key in row.keys() - {"computed"}:
            assert again[key] == (row[key] and pytest.approx(row[key], rel=1e-3, abs=1e-6)), key


def test_fsdp_in_bf16_gives_the_gradient_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr("pentagym.models.local.policy._fast_in_bf16", lambda _: True)
    train_steps(tmp_path / "one", "llama", True, 1)
    statuses = launch(lambda: train_steps(tmp_path / "two", "llama", True, 1), tmp_path, fsdp=True)
    assert statuses == [0, 0]
    states = (
        load_file(tmp_path / f / "checkpoints/step-000001.safetensors") for f in ("one", "two")
    )
    one, two = (torch.cat([s[k].flatten() for k in sorted(s) if "exp_avg/" in k]) for s in states)
    assert two.dtype == torch.float32
    assert (one - two).norm() < 0.05 * one.norm()


@pytest.mark.parametrize(
    ("fsdp", "family", "full"),
    # gpt2 ties its head, and qwen3_5 has recurrent layers and a vision tower.
    [
        (False, "llama", False),
        (True, "llama", False),
        (True, "qwen3_5", False),
        (True, "gpt2", True),
    ],
)
def test_two_processes_give_the_update_of_one(fsdp, family, full, tmp_path, monkeypatch):
    train_steps(tmp_path / "one", family, full, 4)
    # The processes make unequal numbers of passes, and only one computes its layers again.
    monkeypatch.setattr(distributed, "pass_capacity", lambda _: 12 if dist.get_rank() else 70)
    assert launch(lambda: train_steps(tmp_path / "two", family, full, 4), tmp_path, fsdp=fsdp) == [
        0,
        0,
    ]
    # A scan rounds otherwise when its chains are cut otherwise.
    assert_same_training(tmp_path / "one", tmp_path / "two", 10 if family == "qwen3_5" else 1)


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_run_resumes_on_another_number_of_processes(fsdp, tmp_path):
    family, mixed = "bloom", tmp_path / "mixed"  # which takes the plain path
    train_steps(tmp_path / "one", family, True, 4)
    train_steps(mixed, family, True, 1)
    statuses = launch(  # two runs in one launch, as a script may make
        lambda: [train_steps(mixed, family, True, steps) for steps in (2, 3)],
        tmp_path,
        fsdp=fsdp,
        count=3,
    )
    assert statuses == [0, 0, 0]
    train_steps(mixed, family, True, 4)
    assert_same_training(tmp_path / "one", mixed)


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_processes_train_on_a_servers_samples_while_it_goes_on_sampling(fsdp, tmp_path):
    model, out = folder_of("llama"), tmp_path / "run"
    env = pg.Environment(
        [f"task {n}" for n in range(6)], reward=lambda r: sum(r.turns[-1].tokens.sampled_ids) / 1000
    )

    def work():
        sizes = {"steps": 4, "tasks_per_step": 2, "samples": 3, "max_tokens": 3}
        with InferenceServer(model, "vllm").running() as server:
            pg.train(env, model, base_url=server.url, out=out, overlap=True, lr=3e-3, **sizes)

    assert launch(work, tmp_path, fsdp=fsdp) == [0, 0]
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["gradient_norm"] > 0 for row in rows] == [True] * 4
    assert max(r.turns[0].tokens.policy_version for r in pg.read_rollouts(out)) >= 2


def test_fsdp_holds_half_of_each_layer_and_takes_a_bf16_base(tmp_path):
    def work():
        policy = trainable_policy("llama")
        for weight in policy.model.parameters():
            weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
        assert Learner(policy, 1e-3).update(make_groups(policy), 1.0).gradient_norm > 0
        held = dict(backend.process_group.replica.policy.model.named_parameters())
        layers = {n: w for n, w in policy.model.named_parameters() if ".layers." in n}
        assert layers and all(2 * held[n].to_local().numel() == layers[n].numel() for n in layers)

    folder_of("llama")
    assert launch(work, tmp_path, fsdp=True) == [0, 0]


@pytest.mark.parametrize(
    ("fsdp", "rank", "killed"),
    [(False, 0, True), (False, 1, False), (True, 0, False), (True, 1, True)],
)
def test_a_process_that_fails_ends_the_others(fsdp, rank, killed, tmp_path, capfd):
    def loss(logprobs, old, advantages):
        if dist.get_rank() == rank and killed:
            os.kill(os.getpid(), signal.SIGKILL)
        return logprobs * (1 / (dist.get_rank() != rank))

    policy = trainable_policy("llama")
    groups, algorithm = make_groups(policy), choose_algorithm(loss=loss)
    statuses = launch(
        lambda: Learner(policy, 1e-3, algorithm).update(groups, 1.0), tmp_path, fsdp=fsdp
    )
    assert statuses == [-signal.SIGKILL if killed and at == rank else 1 for at in range(2)]
    if rank == 1:
        assert "Another process of this launch stopped" in (tmp_path / "error.txt").read_text()
    if not killed:
        told = capfd.readouterr().err if rank else (tmp_path / "error.txt").read_text()
        assert "The loss function failed: ZeroDivisionError" in told


def test_under_ddp_one_process_can_run_out_of_memory_and_go_on(tmp_path, monkeypatch, capfd):
    def short_of_memory(policy, sequences, loss, temperature, capacity, **options):
        if dist.get_rank() == 1 and capacity is None:
            raise torch.OutOfMemoryError
        return real(policy, sequences, loss, temperature, capacity, **options)

    train_steps(tmp_path / "one", "llama", False, 4)
    real = replica.accumulate_gradients
    monkeypatch.setattr(replica, "accumulate_gradients", short_of_memory)
    statuses = launch(
        lambda: train_steps(tmp_path / "two", "llama", False, 4), tmp_path, fsdp=False
    )
    assert statuses == [0, 0] and "Out of memory" in capfd.readouterr().err
    assert_same_training(tmp_path / "one", tmp_path / "two")


def test_a_loss_from_a_file_reaches_the_other_processes(tmp_path):
    (tmp_path / "halving.py").write_text("def half(x):\n    return x / 2\n")
    (tmp_path / "mine.py").write_text(
        "from halving import half\ndef loss(logprobs, old, a):\n    return half(-a * logprobs)\n"
    )

    def work():
        algorithm = choose_algorithm(loss=f"{tmp_path}/mine.py:loss")
        assert Learner(policy, 1e-3, algorithm).update(make_groups(policy), 1.0).gradient_norm > 0

    policy = trainable_policy("llama")
    assert launch(work, tmp_path, fsdp=False) == [0, 0]


def test_other_engines_are_refused(monkeypatch):
    for name, value in {"LOCAL_RANK": 0, "WORLD_SIZE": 2, "ACCELERATE_USE_DEEPSPEED": True}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(pg.InputError, match="not --use_deepspeed"):
        pg.sft("run", "model")


def nodes(part):
    tree = TokenTree()
    for sequence in part:
        tree.add(sequence.inputs)
    return len(tree)


def as_sequences(lists):
    return [TokenSequence(ids, [len(ids) - 1], [0.0], 1.0) for ids in lists]


ID_LISTS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), max_size=15)


@given(ID_LISTS, st.integers(1, 5), st.integers(1, 30), st.booleans())
def test_every_sequence_is_in_one_part_and_no_pass_is_too_large(lists, count, capacity, on_tree):
    sequences = as_sequences(lists)
    shares, passes = balance(sequences, count, on_tree), pack(sequences, capacity, on_tree)
    assert len(shares) == count
    for parts in (shares, passes):
        assert sorted(id(s) for part in parts for s in part) == sorted(map(id, sequences))
    for part in passes:
        size = nodes(part) if on_tree else len(part) * max(len(s.inputs) for s in part)
        assert len(part) == 1 or size <= capacity


def test_shares_are_even_in_computed_tokens_not_in_sequences():
    random = Random(0)
    prompts = [[random.randrange(999) for _ in range(100)] for _ in range(2)]
    long = [prompts[0] + [random.randrange(999) for _ in range(100)] for _ in range(8)]
    short = [prompts[1] + [random.randrange(999) for _ in range(5)] for _ in range(60)]
    shares = balance(as_sequences(long + short), 2, True)
    assert abs(nodes(shares[0]) - nodes(shares[1])) <= 100
    assert max(map(len, shares)) > 60
