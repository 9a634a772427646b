"""Training on vLLM's and SGLang's routes, served by tests/inference_server.py."""

import asyncio
import json
import threading
from contextlib import ExitStack, suppress

import pytest
import torch
from inference_server import InferenceServer
from safetensors.torch import load_file
from tiny_models import folder_of

import pentagym as pg
from pentagym.models.servers import model, server

TASKS = [f"task {n}" for n in range(6)]
SMALL = {"tasks_per_step": 2, "samples": 3, "max_tokens": 3, "lr": 3e-3, "lora_rank": 4}
KINDS = ["vllm", "sglang"]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(server, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(model, "BACKOFFS", (0.01,) * 4)
    monkeypatch.setattr("pentagym.trainer.servers.logprob_check._TOKENS", 6)


def low_ids(rollout):
    return -sum(rollout.turns[-1].tokens.sampled_ids) / 1000


async def two_turns(episode):
    first = [*episode.task.messages, await episode.chat(episode.task.messages)]
    await episode.chat([*first, pg.Message("user", "and then?")])


def serving(kind="vllm", *flaws, **more):
    return InferenceServer(folder_of("llama"), kind, *flaws, **more).running()


def train(urls, out, env=None, **more):
    env = env or pg.Environment(TASKS, reward=low_ids)
    return pg.train(env, folder_of("llama"), base_url=urls, out=out, **SMALL | more)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def versions(rollout):
    return [turn.tokens.policy_version for turn in rollout.turns]


@pytest.mark.parametrize("kind", KINDS)
def test_each_step_samples_the_last_steps_weights_and_a_rollout_stays_on_one_replica(
    kind, tmp_path
):
    env = pg.Environment(TASKS, eval_tasks=["held out"], harness=two_turns, reward=low_ids)
    with serving(kind) as one, serving(kind) as other:
        result = train([one.url, f"{other.url}/v1"], tmp_path, env, steps=3, temperature=0.7)
        assert one.adapters == other.adapters == {} and not (tmp_path / ".adapters").exists()
    assert [row["logprob_gap"] < 1e-4 for row in metrics(tmp_path)] == [True] * 3
    homes = []
    for rollout in pg.read_rollouts(tmp_path):
        assert versions(rollout) == [rollout.step - (rollout.phase == "train")] * 2
        first, second = (turn.tokens for turn in rollout.turns)
        prompt = first.prompt_ids + first.sampled_ids + second.prompt_ids
        home = next(s for s in (one, other) if any(sent == prompt for _, sent in s.calls))
        assert any(sent == first.prompt_ids for _, sent in home.calls)
        homes.append(home)
    assert min(homes.count(one), homes.count(other)) >= 9
    local = pg.evaluate(env, result.model, out=tmp_path / "local", temperature=0, max_tokens=3)
    assert local.mean_reward == result.reward_after


@pytest.mark.parametrize(
    ("kind", "flaw", "cause", "steps_taken"),
    [
        ("vllm", "raw logprobs", "leave out the temperature.*processed_logprobs", 0),
        ("sglang", "raw logprobs", "leave out the temperature.*ORIGINAL_LOGPROB", 0),
        ("vllm", "other tokenizer", "another tokenizer", 0),
        ("vllm", "ignores adapter", "version 1.*match the base model", 0),
        ("vllm", "stale", "version 2.*its adapter is stale", 1),
        ("vllm", "no lora", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", 0),
        ("vllm", "own limit", "cut a reply at 2 tokens", 0),
        ("vllm", "cuts prompts", "did not use the prompt", 0),
        *((kind, "no ids", "no token ids", 0) for kind in KINDS),
        *((kind, "short logprobs", "a logprob for each", 0) for kind in KINDS),
    ],
)
def test_a_server_that_would_spoil_training_stops_it_with_the_cause(
    kind, flaw, cause, steps_taken, tmp_path
):
    # At this rate a stale adapter is well within the tolerance for bf16.
    with serving(kind, flaw) as served, pytest.raises(pg.RunError, match=cause):
        train(served.url, tmp_path, steps=3, temperature=0.7, lr=1e-4)
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == steps_taken


def test_another_model_is_told_from_rounding(tmp_path):
    with serving("vllm", "bf16") as noisy:
        train(noisy.url, tmp_path / "noisy", steps=2, temperature=0.7)
    assert all(row["logprob_gap"] > 0.005 for row in metrics(tmp_path / "noisy"))
    other = InferenceServer(folder_of("llama"))
    other.base.lm_head.weight.data = other.base.lm_head.weight.data.flip(0)
    with other.running(), pytest.raises(pg.RunError, match="may serve another model"):
        train(other.url, tmp_path / "other", steps=1)


def outage_at_step_2(served, stack, then):
    """A harness during which the server goes away, with calls under way."""
    once = threading.Lock()

    async def harness(episode):
        first = [*episode.task.messages, await episode.chat(episode.task.messages)]
        if served and len(served.loaded) == 2 and once.acquire(blocking=False):
            await asyncio.to_thread(stack.close)
            threading.Timer(0.3, then).start()
        await episode.chat([*first, pg.Message("user", "and then?")])

    return pg.Environment(TASKS, harness=harness, reward=low_ids)


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_restart_the_run_is_the_one_that_had_no_outage(kind, tmp_path, capsys):
    with ExitStack() as stack:
        served = stack.enter_context(serving(kind))
        train(served.url, tmp_path / "whole", outage_at_step_2(None, None, None), steps=3)
        served.loaded.clear()
        env = outage_at_step_2(served, stack, lambda: stack.enter_context(served.running()))
        train(served.url, tmp_path / "broken", env, steps=3)
    assert "has lost its adapter" in capsys.readouterr().err
    assert [name[-2:] for name, _ in served.loaded] == ["v0", "v1", "v1", "v2", "v3"]
    assert [row["failed"] for row in metrics(tmp_path / "broken")] == [0, 0, 0]
    whole, broken = (
        tmp_path / name / "model/adapter_model.safetensors" for name in ("whole", "broken")
    )
    torch.testing.assert_close(load_file(whole), load_file(broken), atol=0, rtol=0)


def test_a_server_that_comes_back_wrong_or_never_stops_the_run_before_that_step(tmp_path):
    def wrongly():
        served.flaws.add("raw logprobs")
        stack.enter_context(served.running())

    cases = [(wrongly, 60, "leave out the temperature"), (str, 2, "did not come back within 2 s")]
    for then, patience, cause in cases:
        out, limits = tmp_path / str(patience), pg.Limits(call_timeout=patience)
        with ExitStack() as stack, pytest.raises(pg.RunError, match=cause):
            served = stack.enter_context(serving())
            env = outage_at_step_2(served, stack, then)
            train(served.url, out, env, steps=3, temperature=0.7, limits=limits)
        assert len(metrics(out)) == 1
        assert all(rollout.reward is not None for rollout in pg.read_rollouts(out))


def test_a_gap_that_only_long_prompts_show_is_warned_of_once(tmp_path):
    env = pg.Environment([task + " x" * 120 for task in TASKS], reward=low_ids)
    with serving("vllm", "wrong when long") as served:
        train(served.url, tmp_path, env, steps=2)
    first, second = metrics(tmp_path)
    assert "are 1 a token from the trainer's" in first["warning"] and "warning" not in second


@pytest.mark.parametrize("hangs", [False, True])
def test_an_agent_that_gives_up_in_an_outage_gets_no_reward(hangs, tmp_path):
    async def impatient(episode):
        await episode.chat("one")
        if episode.task.id == "0":
            served.adapters, held = {}, served.adapters
            served.flaws |= {"hangs"} if hangs else set()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await episode.chat("two")
            served.adapters = held
            served.flaws.clear()

    env = pg.Environment(TASKS[:2], harness=impatient, reward=low_ids)
    with serving() as served, pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "POLL_SECONDS", 600)  # so that nothing mends it meanwhile
        patch.setattr(model, "PATIENCE", 0.2 if hangs else 600)
        train(served.url, tmp_path, env, steps=1, samples=2, concurrency=1)
    outcomes = {(r.task.id, r.status, r.reward is None) for r in pg.read_rollouts(tmp_path)}
    assert outcomes == {("0", "model_failed", True), ("1", "out_of_tokens", False)}


def test_overlap_keeps_only_the_adapters_in_use_and_resumes_on_another_server(tmp_path):
    env = pg.Environment(TASKS, harness=two_turns, reward=low_ids)
    for kind, steps in zip(KINDS, (4, 6), strict=True):
        with serving(kind) as served:
            train(served.url, tmp_path, env, steps=steps, overlap=True, max_staleness=1)
        assert served.most_adapters <= 3
    assert [row["staleness"] for row in metrics(tmp_path)] == [0, 1, 1, 1, 0, 1]
    assert all(len(set(versions(r))) == 1 for r in pg.read_rollouts(tmp_path) if r.reward)


def test_the_servers_context_ends_a_reply_and_keeps_out_a_prompt(tmp_path):
    env = pg.Environment(["x" * 20, "x" * 60], reward=lambda rollout: 0)
    with serving(context=42) as served:
        options = {"base_url": served.url, "api": "tokens", "max_tokens": 30, "temperature": 0}
        pg.evaluate(env, folder_of("llama"), out=tmp_path, **options)
    short, long = sorted(pg.read_rollouts(tmp_path), key=lambda rollout: rollout.task.id)
    (turn,) = short.turns
    assert (turn.stop, turn.usage.prompt_tokens + turn.usage.completion_tokens) == (
        "context_limit",
        42,
    )
    assert (long.status, long.turns) == ("out_of_context", [])


def test_what_a_server_cannot_do_is_refused_before_anything_is_made(tmp_path):
    out = tmp_path / "run"
    with serving() as served:
        for urls, more, cause in [
            (served.url, {"full": True}, "leave out --full"),
            ([served.url, f"{served.url}/v1/"], {}, "given twice"),
            (None, {"ray": True}, "cannot be sent to Ray"),
        ]:
            with pytest.raises(pg.InputError, match=cause):
                train(urls, out, **more)
        with pytest.raises(pg.InputError, match="does not serve 'other'"):
            pg.evaluate("order-number", "other", base_url=served.url, api="tokens", out=out)
        served.kind = "a proxy"
        with pytest.raises(pg.InputError, match="is not vLLM, SGLang or llama"):
            train(served.url, out)
    with pytest.raises(pg.RunError, match="Connection refused"):
        train(served.url, out)
    assert not out.exists()
