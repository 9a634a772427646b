"""verl's real config, data set and agent loop workers, with a local sampler for its server."""

from collections import defaultdict
from itertools import compress

import pytest
from transformers import AutoTokenizer

from bench.common import ROOT
from compat.trainer_model import ENVS, tiny_model
from compat.trainer_peers import probe, run_in

VERL = "verl"


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("verl"), ROOT / "examples/trainers/with_verl.py"
    commands = [
        run_in(VERL, example, f"--env={ENVS}:{env}", f"--model={tiny_model()}", out, cwd=folder)
        for env, out in [("adder", "--out=steady"), ("flaky_adder", "--out=it's flaky, a=b")]
    ]
    result = probe(VERL, "verl_probe.py", *commands, cwd=folder)
    assert not result["ray_started"]
    return result


def test_each_row_is_exactly_what_one_rollout_sent_and_sampled(ran):
    batch, by_request = ran["legacy"], defaultdict(list)
    for request, *call in batch["calls"]:
        by_request[request].append(call)
    expected = [
        (
            calls[-1][0] + calls[-1][1],
            [i for c in calls for i in c[1]],
            sum(sum(c[2]) for c in calls),
        )
        for calls in by_request.values()
    ]
    found = [
        (list(compress(ids, real)), list(compress(response, mask)), sum(compress(logprobs, mask)))
        for ids, real, response, mask, logprobs in zip(
            *map(batch.get, ["input_ids", "attention_mask", "responses", "response_mask"]),
            batch["rollout_log_probs"],
            strict=True,
        )
    ]
    assert len(found) == 8 and sum(len(calls) == 2 for calls in by_request.values()) >= 6
    for ours, theirs in zip(sorted(found), sorted(expected), strict=True):
        assert ours[:2] == theirs[:2] and ours[2] == pytest.approx(theirs[2], abs=1e-3)


def test_the_reward_is_the_environments(ran):
    batch, decode = ran["legacy"], AutoTokenizer.from_pretrained(tiny_model()).decode
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    right = [decode(list(compress(*row))).endswith("assistant\n5<|im_end|>") for row in rows]
    assert [sum(scores) for scores in batch["rm_scores"]] == right and 0 < sum(right) < 8


def test_a_response_never_outgrows_its_length_and_is_not_cut(ran):
    batch = ran["short"]
    assert {len(response) for response in batch["responses"]} == {40}
    assert sum(map(sum, batch["response_mask"])) == sum(len(call[2]) for call in batch["calls"])


def test_a_prompt_that_is_too_long_is_refused(ran):
    assert "data.max_prompt_length allows 50" in ran["long_prompt"]


def test_the_default_trainers_worker_leaves_a_failure_out(ran):
    rows = ran["v1"]["rows"]
    rewards = {key: row["reward"] for key, row in rows.items()}
    assert rewards == {"a_0_0": 10, "a_2_0": 12, "b_0_0": 10, "b_2_0": 12}
    assert ran["v1"]["statuses"] == {"a": "finished", "b": "finished"}
    assert all(row["min_global_steps"] == row["max_global_steps"] == 7 for row in rows.values())


def test_a_lone_survivor_is_validated_but_not_trained_against_a_baseline_of_zero(ran):
    assert list(ran["lone"]["rows"]) == ["b_0_0"]  # b is the held-out task
    assert ran["lone"]["statuses"] == {"a": "failure", "b": "finished"}
