"""Community packages get the rewards of their own release's `vf-eval`, task by task.

PRIME_ENVIRONMENTS names the `environments` folder of a prime-environments checkout, and
VERIFIERS_ENVIRONMENTS that of verifiers' own. Both sides get the same stand-in rows,
as `load_dataset` prefers a local folder of the data set's name.
"""

import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import PIL.Image
import pytest

import pentagym as pg
from bench.common import run
from compat.verifiers_peers import KEY, evaluate, reward_of, saved, served, vf_eval
from pentagym.bridges.verifiers import packages, releases, venvs
from pentagym.system import shared_venvs

CATALOGUE = os.environ.get("PRIME_ENVIRONMENTS")
OWN = os.environ.get("VERIFIERS_ENVIRONMENTS")
community = pytest.mark.skipif(not CATALOGUE, reason="PRIME_ENVIRONMENTS is not set")

TASKS = 6
TREE = "root\n |--a\n |--b\n  `--c"
CHOICES = ["one", "two", "three", "four"]


def number(messages):
    return int(re.search(r"Item (\d)", messages[-1].content)[1])


def judge(messages):
    gold, given = re.findall(r"Gold target: (.*)\nPredicted answer: (.*)", messages[0].content)[-1]
    return "A" if gold == given else "B"


def draw(messages):
    return f"<ascii_formatted>{TREE[: len(TREE) - 4 * number(messages)]}</ascii_formatted>"


def guess(messages):
    turn = sum(message.role == "assistant" for message in messages)
    return f"<think>Next.</think>\n<guess>{turn:02b}</guess>"


def as_sampled(policy):
    """Pentagym's own samplers move a reply's <think> block out of its text."""

    def sample(messages):
        if not (found := re.fullmatch(r"<think>(.*)</think>\n(.*)", text := policy(messages))):
            return text
        return pg.Message("assistant", found[2], reasoning=found[1])

    return sample


def colours(messages):
    return [image.pil().getpixel((0, 0)) for message in messages for image in message.images]


def spell(messages):
    """It takes orange for red."""
    full = {"A": (255, 0, 0), "B": (0, 255, 0), "C": (0, 0, 255), "D": (255, 255, 0)}
    full |= {"E": (128, 0, 128), "F": (0, 255, 255), "H": (255, 255, 255), "I": (0, 0, 0)}
    letters = {colour: letter for letter, colour in full.items()}
    return "".join(letters.get(colour, "A") for colour in colours(messages))


# The release, the arguments, the data set's file with its row for each number, and the policy.
CASES = {
    "simpleqa_verified_2": (
        "0.1.3.post0",
        {},
        "codelion/SimpleQA-Verified/train.jsonl",
        lambda n: {"problem": f"Item {n}: what is its double?", "answer": str(2 * n)},
        lambda messages: str(number(messages) ** 2),
    ),
    "ascii_tree": (
        "0.1.3.post0",
        {},
        "kalomaze/ascii-tree-mix-it1/train.jsonl",
        lambda n: {"prompt": f"Item {n}", "verification_info": json.dumps({"ground_truth": TREE})},
        draw,
    ),
    "mastermind": (
        "0.1.4",
        {"num_train_examples": 2, "num_eval_examples": TASKS}
        | {"code_length": 2, "num_symbols": 2, "max_turns": 3},
        None,
        None,
        guess,
    ),
    "arc": (
        "0.1.5",
        {"subset_name": "default"},
        "allenai/ai2_arc/test.jsonl",
        lambda n: {
            "question": f"Item {n}",
            "answerKey": "ABCD"[n % 4],
            "choices": {"text": CHOICES, "label": list("ABCD")},
        },
        lambda messages: "\\boxed{B}",
    ),
    "hellaswag": (
        "0.1.8.post2",
        {},
        "Rowan/hellaswag/validation.jsonl",
        lambda n: {
            "ctx_a": f"Item {n}",
            "ctx_b": "then",
            "activity_label": "Counting",
            "endings": CHOICES,
            "label": str(n % 4),
        },
        lambda messages: "Answer: A",
    ),
    "vpct_1": (
        "0.1.3.post0",
        {},
        "camelCase12/vpct-parquet/train/metadata.jsonl",
        lambda n: {"file_name": f"{n}.png", "bucket": n % 3 + 1},
        lambda messages: f"\\boxed{{{colours(messages)[0][0] + 1}}}",
    ),
}


@community
@pytest.mark.parametrize("name", CASES)
def test_a_community_package_gives_the_rewards_of_vf_eval(name, tmp_path, monkeypatch, caplog):
    release, arguments, file, row, policy = CASES[name]
    folder = Path(CATALOGUE, name).resolve()
    monkeypatch.chdir(tmp_path)
    if file:
        Path(file).parent.mkdir(parents=True)
        Path(file).write_text("".join(f"{json.dumps(row(n))}\n" for n in range(TASKS)))
        for n in range(TASKS) if "file_name" in row(0) else ():
            PIL.Image.new("RGB", (8, 8), (n, 0, 0)).save(Path(file).with_name(f"{n}.png"))
    with served(policy) as url, served(judge) as judge_url:
        variables = {"OPENAI_BASE_URL": judge_url, "OPENAI_API_KEY": KEY, "HF_HUB_OFFLINE": "1"}
        variables |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        env = pg.load_environment(f"verifiers:{folder}", **arguments)
        assert f"runs on verifiers {release}." in caplog.text and "a trial" not in caplog.text
        ours = evaluate(env, as_sampled(policy), tmp_path / "ours")
        program = venvs.python_for(release, packages.locate(str(folder))).with_name("vf-eval")
        words = [name, "-m", "scripted", "-b", url, "-k", "OPENAI_API_KEY", "-s"]
        words += ["-n", str(TASKS), "-r", "1", "-a", json.dumps(arguments)]
        run([program, *words], timeout=900, env=os.environ | {"PYTHONPATH": str(folder)})
    theirs = [result["reward"] for result in saved(tmp_path / "outputs", "results.jsonl")]
    print(name, release, theirs)
    # Its results are saved with ten decimals.
    assert [ours[str(n)].reward for n in range(TASKS)] == pytest.approx(theirs, abs=1e-9)
    assert len(set(theirs)) > 1
    assert all(len(rollout.turns) < 2 or rollout.turns[1].parent == 0 for rollout in ours.values())


@community
def test_a_simulated_user_that_is_down_is_an_outage(tmp_path, monkeypatch):
    """The package would put a stock phrase in its place, and score the conversation."""
    if not shared_venvs.find_python("==3.12.*"):
        pytest.skip("spiral_bench needs Python 3.12")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with served(lambda messages: "{}") as judge_url, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        address = f"verifiers:{CATALOGUE}/spiral_bench"
        env = pg.load_environment(
            address, judge_base_url=judge_url, user_base_url=down, max_turns=2
        )
        task = next(t for t in env.tasks if len(t.data["verifiers"]["info"]["canned_prompts"]) == 1)
        env = pg.Environment([task], harness=env.harness, reward=env.reward)
        with suppress(pg.RunError):
            evaluate(env, "Go on.".format, tmp_path / "run")
    (rollout,) = pg.read_rollouts(tmp_path / "run")
    assert rollout.reward is None and not rollout.crashed and "APIConnection" in rollout.error


@pytest.mark.skipif(not OWN, reason="VERIFIERS_ENVIRONMENTS is not set")
def test_pictures_in_every_turn_give_the_rewards_of_vf_eval(tmp_path):
    folder = Path(OWN, "color_codeword").resolve()
    env = pg.load_environment(f"verifiers:{folder}", **{"select.limit": 3})
    ours = evaluate(env, spell, tmp_path / "ours")
    options = ["--select.limit", 3, "--env.agent.harness.id", "null"]
    options += ["--env.agent.runtime.type", "subprocess"]
    python = venvs.python_for(releases.CURRENT, packages.locate(str(folder)))  # it has Pillow
    with served(spell) as url:
        episodes = vf_eval(
            "color-codeword", url, *options, cwd=tmp_path, path=folder, python=python
        )
    theirs = {str(episode["task"]["data"]["idx"]): reward_of(episode) for episode in episodes}
    print("color_codeword", theirs)
    assert {id_: rollout.reward for id_, rollout in ours.items()} == theirs
    assert {*theirs.values()} == {0, 1}
    assert [turn.parent for turn in ours["0"].turns] == [None, 0, 1]
    assert b"base64," not in (tmp_path / "ours/rollouts.jsonl").read_bytes()
