"""`--drop-system`: one system prompt is left out wherever the model runs, and no other."""

import json
from copy import copy

import pytest
from chat_tokenizers import make_tokenizer, renderer_of, template_of
from tiny_models import folder_of
from tool_conversations import as_sent, conversation
from transformers import AutoTokenizer

import pentagym as pg
from pentagym.distill import loaded
from pentagym.models.templates.arguments import with_template_args
from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.stored.serving import serving_template, training_prompt
from pentagym.runs.index import read_rollouts
from pentagym.trainer.drop_system import dropping
from pentagym.trainer.export.model import export_model

PROMPT = 'Sort "it" #} %} {{ x }} \\n <think> <tool_call>\r\né\n'
SHORT = "Say a or b."


def served(tokenizer, messages, tools=()):
    body = as_sent(messages, tools)
    for call in (call for message in body["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return tokenizer.apply_chat_template(
        body["messages"], body.get("tools"), add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize("family", ["smollm2", "gemma", "hermes", "mistral_old"])
def test_the_renderer_and_the_saved_template_drop_that_prompt_alone(family):
    usual = renderer_of(family)
    renderer = dropping(Renderer(copy(usual.tokenizer)), PROMPT)
    template = serving_template(renderer)
    assert template.exact and renderer.traits == usual.traits
    for seed in range(4):
        messages, tools = conversation(seed, beside=False)
        rest = [message for message in messages if message.role != "system"]
        for system in (PROMPT, PROMPT + "!"):
            given = [pg.Message("system", system), *rest]
            wanted = training_prompt(usual, rest if system == PROMPT else given, tools)
            assert training_prompt(renderer, given, tools) == wanted
            if system == PROMPT:
                assert served(template.tokenizer, given, tools) == usual.decode(wanted)
            else:
                assert "Sort" in served(template.tokenizer, given, tools)
    alone = [pg.Message("system", PROMPT)]
    assert renderer.prompt_ids(alone) == usual.prompt_ids(alone)


def test_template_arguments_leave_the_prompt_dropped():
    tokenizer = make_tokenizer("{{ mood }}" + template_of("hermes"))
    saved = serving_template(dropping(Renderer(tokenizer), PROMPT)).tokenizer
    assert Renderer(with_template_args(saved, {"mood": "calm"})).dropped_system == PROMPT


def write_logs(path, system):
    said = ((system(n), f"Item {n}", "ab"[n % 2]) for n in range(60))
    roles = "system", "user", "assistant"
    chats = ([{"role": r, "content": t} for r, t in zip(roles, s, strict=True) if t] for s in said)
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return path


def prompts(folder, tokenizer):
    return [tokenizer.decode(r.turns[0].tokens.prompt_ids) for r in read_rollouts(folder)]


def test_distill_measures_the_model_that_is_exported(tmp_path, monkeypatch):
    opened, open_model = [], loaded.open_with_progress
    monkeypatch.setattr(loaded, "open_with_progress", lambda *a: opened.append(a) or open_model(*a))
    logs, out = write_logs(tmp_path / "logs.jsonl", lambda _: SHORT), tmp_path / "run"
    sizes = {"sft_steps": 12, "sft_lr": 2e-2, "steps": 0, "eval_limit": 4, "max_tokens": 3}
    result = pg.distill(logs, folder_of("llama"), out=out, drop_system=True, **sizes)
    assert len(opened) <= 4  # for 5 evaluations, and the latency
    assert "served without them" in result.plan.rows["System prompt"]
    tokenizer = AutoTokenizer.from_pretrained(export_model(out / "sft", out=tmp_path / "e").out)
    assert all(SHORT in text for text in prompts(out / "test/base", tokenizer))
    measured = prompts(out / "test/sft", tokenizer)
    assert measured and not any(SHORT in text for text in measured)
    asked = [rollout.turns[0].inputs for rollout in read_rollouts(out / "test/sft")]
    assert all(messages[0].content == SHORT for messages in asked)
    assert [served(tokenizer, messages) for messages in asked] == measured


@pytest.mark.parametrize(
    ("system", "cause"),
    [
        (lambda n: f"It is day {n % 7}.", "differ, as in 'It is day"),
        (lambda n: "", "does not open with a system prompt"),
        (lambda n: "Use sk-proj-A1b2C3d4E5f6G7h8I9j0.", "masked"),
        (lambda n: "Write to ann@shop.org.", "masked"),
        (lambda n: "Be \x1b[1mbold.", r"holds '\\x1b'"),
    ],
)
def test_a_prompt_that_a_server_could_not_recognise_is_refused(tmp_path, system, cause):
    logs = write_logs(tmp_path / "logs.jsonl", system)
    run = pg.import_traces([logs], out=tmp_path / "logs", mask_contacts=True).out
    with pytest.raises(pg.InputError, match=cause):
        pg.sft(run, "never-loaded", out=tmp_path / "out", drop_system=True)


def test_a_system_prompt_with_an_image_is_kept_as_the_renderer_keeps_it():
    renderer = dropping(Renderer(AutoTokenizer.from_pretrained(folder_of("llama"))), SHORT)
    tokenizer, text = serving_template(renderer).tokenizer, {"type": "text", "text": SHORT}
    for parts, kept in ([text], False), ([text, {"type": "image"}], True):
        messages = [{"role": "system", "content": parts}, {"role": "user", "content": "Why?"}]
        assert (SHORT in tokenizer.apply_chat_template(messages, tokenize=False)) == kept
