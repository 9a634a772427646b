import json
import shlex
from dataclasses import replace

import pytest
import torch
from chat_tokenizers import ADD, Chat, make_tokenizer, renderer_of, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import TEMPLATE, folder_of, plain_logprobs, trainable_policy
from typer.testing import CliRunner

import pentagym as pg
from pentagym.cli import app
from pentagym.core.rollout import Turn
from pentagym.models.rendering import Renderer
from pentagym.rollout.targets import TAMPERED
from pentagym.trainer.demonstrations import TOO_LONG, Demonstrations
from pentagym.trainer.passes import mean_surprise

FAMILIES = ["smollm2", "hermes", "xml", "llama", "mistral_old", "mistral_new", "gemma", "glm"]
SMALL = {"lr": 1e-2, "lora_rank": 4, "batch_size": 4}


def said(text="", *calls):
    return pg.Message("assistant", text, calls)


def logged(*exchanges, tools=(ADD,)):
    turns = [
        Turn(at - 1 if at else None, tuple(inputs), reply, tools)
        for at, (inputs, reply) in enumerate(exchanges)
    ]
    return pg.Rollout(pg.Task("Sum?"), turns=turns)


QUESTION = [pg.Message("user", "Sum?")]
CALL = pg.ToolCall("toolu_01", "add", '{"a":1,"b":2}')
RESULT = [pg.Message("tool", "3", tool_call_id="toolu_01")]
EXCHANGES = [
    ([pg.Message("system", "Be exact."), *QUESTION], said("", CALL)),
    (RESULT, said("It is 3.")),
    ([pg.Message("user", "Sure?")], said("Yes.")),
]


def demonstrate(rollout, renderer, context=10_000):
    shown = Demonstrations([rollout], renderer, context)
    return shown, shown.sequences(range(len(shown)))


def targets(sequence):
    """The runs of trained ids, one for each turn."""
    runs = []
    for at in sequence.trained:
        if at - 1 not in sequence.trained:
            runs.append([])
        runs[-1].append(sequence.ids[at])
    return runs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_sampled_the_targets_would_have_the_same_ids_and_replies(family):
    shown, (sequence,) = demonstrate(logged(*EXCHANGES), renderer_of(family))
    assert (shown.turns, shown.left_out) == (3, {})
    chat, (first, second, third) = Chat(tokenizer_of(family), [ADD]), targets(sequence)
    (made,) = chat.turn(EXCHANGES[0][0], first).reply.tool_calls
    assert (made.name, json.loads(made.arguments)) == ("add", {"a": 1, "b": 2})
    answer = chat.turn([replace(RESULT[0], tool_call_id=made.id)], second)
    last = chat.turn(EXCHANGES[2][0], third)
    assert (answer.reply.content.strip(), last.reply.content.strip()) == ("It is 3.", "Yes.")
    assert last.stop == "end" and chat.ids == sequence.ids


def test_only_the_replies_and_their_ends_are_trained():
    _, (sequence,) = demonstrate(logged(*EXCHANGES), renderer_of("smollm2"))
    assert [tokenizer_of("smollm2").decode(ids) for ids in targets(sequence)] == [
        '<tool_call>{"name": "add", "arguments": {"a":1,"b":2}}</tool_call><|im_end|>',
        "It is 3.<|im_end|>",
        "Yes.<|im_end|>",
    ]


@settings(max_examples=40)
@given(st.sampled_from(FAMILIES), st.lists(st.text(max_size=12), min_size=1, max_size=4))
def test_every_turn_is_trained_or_counted(family, texts):
    rollout = logged(*((QUESTION, said(text + "<|im_end|></s>")) for text in texts))
    shown, sequences = demonstrate(rollout, renderer_of(family))
    runs = [ids for sequence in sequences for ids in targets(sequence)]
    assert len(runs) == shown.turns == len(texts) - shown.left_out.total()
    for ids in runs:
        assert [i in renderer_of(family).stop_ids for i in ids] == [False] * (len(ids) - 1) + [True]


def test_a_prompt_that_opens_reasoning_is_followed_by_its_end():
    tokenizer = make_tokenizer(
        TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    )
    reply = pg.Message("assistant", "3", reasoning="One and two.")
    _, (sequence,) = demonstrate(logged((QUESTION, reply), tools=()), Renderer(tokenizer))
    assert tokenizer.decode(targets(sequence)[0]) == "One and two.\n</think>\n\n3<|im_end|>"


def test_turns_that_fit_are_trained_and_the_rest_counted():
    renderer = renderer_of("hermes")
    _, (whole,) = demonstrate(logged(*EXCHANGES), renderer)
    shown, (cut,) = demonstrate(logged(*EXCHANGES), renderer, len(whole.ids) - 1)
    assert (shown.turns, shown.left_out) == (2, {TOO_LONG: 1})
    assert targets(cut) == targets(whole)[:2]


def test_a_turn_that_cannot_be_learned_is_still_history():
    broken = said("", replace(CALL, arguments='{"a": 1,'))
    shown, (sequence,) = demonstrate(
        logged((QUESTION, broken), *EXCHANGES[1:]), renderer_of("smollm2")
    )
    assert shown.left_out == {"a tool call with broken JSON": 1}
    assert len(targets(sequence)) == 2
    assert '{"a": 1,' in tokenizer_of("smollm2").decode(sequence.ids)


def test_a_reply_that_was_cut_off_does_not_teach_the_model_to_stop_there():
    rollout = logged((QUESTION, said("It i")))
    rollout.turns[0] = replace(rollout.turns[0], stop="token_limit")
    shown, sequences = demonstrate(rollout, renderer_of("smollm2"))
    assert (sequences, shown.left_out) == ([], {"cut off by a token limit": 1})


@pytest.mark.parametrize(
    "reply",
    [
        said("It is...[truncated]"),
        said("__REDACTED__"),
        said("", replace(CALL, arguments='{"a": "1 litellm_truncated"}')),
    ],
)
def test_a_loggers_mark_is_not_taught(reply):
    shown, _ = demonstrate(logged((QUESTION, reply), EXCHANGES[2]), renderer_of("smollm2"))
    assert (shown.turns, shown.left_out) == (1, {TAMPERED: 1})


@pytest.mark.parametrize("family", ["llama", "mistral:sliding"])
def test_the_held_out_loss_is_the_plain_cross_entropy(family):
    policy = trainable_policy(family)
    rollouts = [logged((QUESTION, said(text)), tools=()) for text in ("abc", "abd", "x" * 30)]
    sequences = Demonstrations(rollouts, Renderer(policy.tokenizer), 512).sequences(range(3))
    plain = [plain_logprobs(policy, s.ids)[[at - 1 for at in s.trained]] for s in sequences]
    assert mean_surprise(policy, sequences) == pytest.approx(-torch.cat(plain).mean().item(), 1e-4)
    assert all(weight.grad is None for weight in policy.trainable().values())


def yes_env():
    tasks = [pg.Task(f"task {n}", "yes") for n in range(40)]
    return pg.Environment(tasks, reward=lambda r: float(r.reply == "yes"), max_tokens=6)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is wrong on every fourth task."""
    script = pg.ScriptedModel(lambda m: "yes" if int(m[-1].content.split()[1]) % 4 else "no")
    return pg.evaluate(yes_env(), script, out=tmp_path_factory.mktemp("teacher")).out


def test_a_teachers_good_rollouts_make_a_model_that_train_takes(teacher, tmp_path):
    options = SMALL | {"full": True, "steps": 30, "min_reward": 1}
    result = pg.sft(teacher, folder_of("llama"), out=tmp_path / "sft", **options)
    assert result.conversations_left_out == {"reward below 1": 10}
    assert result.loss_after < 0.5 < result.loss_before
    env = yes_env()
    env.eval_tasks = env.tasks
    more = pg.train(env, result.model, out=tmp_path / "rl", steps=1, tasks_per_step=2, samples=2)
    assert more.reward_before == 1


def test_a_resumed_run_ends_where_an_unbroken_one_does(teacher, tmp_path):
    model = folder_of("llama")
    whole = pg.sft(teacher, model, out=tmp_path / "whole", steps=10, **SMALL)
    pg.sft(teacher, model, out=tmp_path / "parts", steps=4, **SMALL)
    parts = pg.sft(teacher, model, out=tmp_path / "parts", steps=10, **SMALL)
    assert (parts.loss_before, parts.loss_after) == pytest.approx(
        (whole.loss_before, whole.loss_after)
    )
    torch.testing.assert_close(
        *(load_file(f"{run.model}/adapter_model.safetensors") for run in (whole, parts))
    )
    lines = (tmp_path / "parts/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 11))
    with pytest.raises(pg.InputError, match="min_reward was None and is now 1"):
        pg.sft(teacher, model, out=tmp_path / "parts", steps=10, min_reward=1, **SMALL)


def test_logs_with_nothing_to_learn_say_why(teacher, tmp_path):
    with pytest.raises(pg.InputError, match="40 left out, reward below 2"):
        pg.sft(teacher, folder_of("llama"), out=tmp_path / "a", min_reward=2)
    env = pg.Environment(["x" * 600], reward=lambda r: 1)
    run = pg.evaluate(env, pg.ScriptedModel("ok"), out=tmp_path / "long").out
    with pytest.raises(pg.InputError, match=f"1 left out, {TOO_LONG}"):
        pg.sft(run, folder_of("llama"), out=tmp_path / "b")


def fine_tune(run, out, *flags):
    words = ["sft", str(run), "--model", folder_of("llama"), "--out", str(out), "--steps=1"]
    return CliRunner().invoke(app, [*words, *flags])


def test_a_teachers_run_is_not_offered_as_logs_to_agree_with(teacher, tmp_path):
    done = fine_tune(teacher, tmp_path)
    assert "--split train" not in done.stderr
    assert done.stdout.endswith(f"pentagym gateway --model {tmp_path / 'model'}\n")


def test_the_command_passes_its_filters_on(tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    with (tmp_path / "logs.jsonl").open("w") as file:
        for order in range(30):
            said = [{"role": "user", "content": f"Order {order}"}]
            said += [{"role": "assistant", "content": "", "tool_calls": [call]}]
            print(json.dumps({"messages": said, "reward": 1}), file=file)
    logs = pg.import_traces(tmp_path / "logs.jsonl", out=tmp_path / "logs").out
    done = fine_tune(logs, tmp_path / "sft", "--min-reward=1", "--drop-errors")
    address, _, _, *given = shlex.split(done.stdout.partition("pentagym train")[2])
    assert given == ["--arg=min_reward=1.0", "--arg=drop_errors=True"]
    pg.load_environment(address, **dict(word.split("=")[1:] for word in given))


def test_learning_from_held_out_tasks_is_warned_of(tmp_path, capsys):
    env = pg.Environment(["a"], eval_tasks=["b"], reward=lambda rollout: 1)
    run = pg.evaluate(env, pg.ScriptedModel("ok"), out=tmp_path / "teacher").out
    pg.sft(run, folder_of("llama"), out=tmp_path / "sft", steps=1)
    assert "--split train" in capsys.readouterr().err


def test_a_model_that_takes_no_adapter_is_told_of_full(teacher, tmp_path):
    with pytest.raises(pg.InputError, match="--full"):
        pg.sft(teacher, folder_of("mamba"), out=tmp_path)
