"""TRL's real GRPOTrainer. vLLM is a stand-in: see vllm_stand_in.py."""

import json
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from bench.common import ROOT
from compat.trainer_model import tiny_model
from compat.trainer_peers import probe, run_in

CASES = ["tools", "program", "short", "server", "colocate"]
# The rewards are 10, a failure, 12 and 13. Had the failure counted as 0, the mean would be 8.75.
MEAN = 35 / 3
ADVANTAGES = sorted([10 - MEAN, 0, 12 - MEAN, 13 - MEAN])


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    return probe("trl", "trl_probe.py", tiny_model(), *CASES, cwd=folder)


def spans(row):
    """The row's text, in runs of one mask value."""
    decode = AutoTokenizer.from_pretrained(tiny_model()).decode
    pairs = groupby(zip(row["mask"], row["ids"], strict=True), lambda pair: pair[0])
    return [(mask, decode([id_ for _, id_ in run])) for mask, run in pairs]


def trained(rows):
    """For each token that reached the loss: the ids up to and with it."""
    return {
        (*row["prompt"], *row["ids"][: at + 1])
        for row in rows
        for at, mask in enumerate(row["mask"])
        if mask
    }


def sampled(generated):
    return {(*prompt, *ids[: at + 1]) for prompt, ids in generated for at in range(len(ids))}


def test_the_example_raises_the_held_out_reward_of_smollm2(tmp_path):
    result = json.loads(run_in("trl", ROOT / "examples/trainers/with_trl.py", cwd=tmp_path))
    print(result)
    assert result["reward_after"] >= result["reward_before"] + 0.3


def test_env_mask_covers_the_tool_result_and_nothing_that_the_model_wrote(ran):
    call = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call><|im_end|>'
    result = "<tool_response>The sum is 5</tool_response>"
    between = f"\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n"
    right = [[(1, call), (0, between), (1, f"{answer}<|im_end|>")] for answer in "56"]
    found = [spans(row) for row in ran["tools"]["rows"] if any(row["mask"])]
    assert sum(row in right for row in found) >= 9  # of 12: the model really samples, and may slip
    assert not any("The sum is" in text for row in found for mask, text in row if mask)


@pytest.mark.parametrize("case", CASES)
def test_the_trained_ids_are_the_sampled_ids(ran, case):
    assert set() < trained(ran[case]["rows"]) <= sampled(ran[case]["generated"])


@pytest.mark.parametrize("case", CASES)
def test_a_failure_is_in_neither_the_baseline_nor_the_loss(ran, case):
    rows, step = ran[case]["rows"], ran[case]["steps"][0]
    expected = sorted(ADVANTAGES * (len(rows) // 4))
    assert sorted(row["advantage"] for row in rows) == pytest.approx(expected, abs=1e-4)
    assert all(any(row["mask"]) == (row["advantage"] != 0) for row in rows)
    assert step["reward"] == pytest.approx(MEAN) and step["pentagym/failed"] == 0.25


def test_an_outside_program_has_both_its_turns_in_one_row(ran):
    for row in (row for row in ran["program"]["rows"] if any(row["mask"])):
        (first, _), (given, text), (second, _) = spans(row)
        assert (first, given, second) == (1, 0, 1) and "Check it" in text


def test_a_rollout_ends_on_its_own_turn_when_the_completion_is_full(ran):
    rows = [row for row in ran["short"]["rows"] if any(row["mask"])]
    assert all(len(row["ids"]) <= 40 and row["mask"][-1] for row in rows)
    assert ran["short"]["steps"][0]["pentagym/cut_short"] > 0


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_vllm_logprobs_agree_with_the_trainers_before_and_after_an_update(ran, mode):
    first, second = ran[mode]["steps"]
    assert first["grad_norm"] > 0 and ran[mode]["batches"][0] == 8
    assert all(step["sampling/sampling_logp_difference/max"] < 1e-3 for step in (first, second))


def test_two_processes_with_unequal_turns_share_one_vllm_server(tmp_path):
    ranks = probe("trl", "trl_probe.py", tiny_model(), "two_processes", cwd=tmp_path)
    first, second = ranks["two_processes"]
    advantages = sorted(row["advantage"] for row in first["rows"] + second["rows"])
    assert advantages == pytest.approx(sorted(ADVANTAGES * 2), abs=1e-4)
    assert [rank["steps"][0]["pentagym/turns"] for rank in (first, second)] == [1.5, 1.5]
    assert all(step["sampling/sampling_logp_difference/max"] < 1e-3 for step in first["steps"])
