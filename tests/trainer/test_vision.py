"""Images in local models: the processor's own tokens, and transformers' own logprobs."""

import asyncio
import gc
import json
import pickle
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from chat_tokenizers import ADD, renderer_of
from plain_passes import take_gradients, weighted
from published_models import checkpoint_of
from tiny_models import folder_of, shake
from vision_models import FAMILIES, noise, own_logprobs, own_processor, vision_checkpoint

import pentagym as pg
from pentagym.core.dialects.chat import write_tool
from pentagym.core.errors import InputError, RunError
from pentagym.core.messages import Message, ToolCall
from pentagym.core.rollout import Rollout, Tokens, Turn
from pentagym.models.controls import Unsupported
from pentagym.models.image_processor import find_image_processor
from pentagym.models.local.engines import TreeEngine
from pentagym.models.local.model import LocalSampler
from pentagym.models.local.policy import load_policy
from pentagym.models.local.tree.forward import VISION
from pentagym.models.open import open_model
from pentagym.models.pretrained import read_config, read_tokenizer
from pentagym.models.protocols import Request, Sampling
from pentagym.models.templates.chat_template import ChatTemplate
from pentagym.models.templates.images import look_up
from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.stored.serving import serving_template, training_prompt
from pentagym.models.token_model import TokenModel
from pentagym.trainer.export.model import export_model
from pentagym.trainer.local.passes import accumulate_gradients, score
from pentagym.trainer.sequences import Demonstrations, sequences_of

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDE, OTHER, TALL = noise(0), noise(1), noise(2, 16, 48)
CALL = ToolCall("call00000", "add", '{"a": 1}')


@cache
def policy_of(family):
    policy = load_policy(vision_checkpoint(family), lora_rank=4)
    shake(policy)
    return policy


def processor_of(family):
    return own_processor(vision_checkpoint(family), family)


def renderer_for(name, size=None):
    return Renderer(read_tokenizer(name), (), find_image_processor(name, read_config(name), size))


def conversation(first, second):
    """Its text is the same whatever the images, and has a long stretch to share after the first."""
    asked = Message.of("user", "Look:", first, "What is this? " * 4)
    result = Message.of("tool", second, "and again", first, tool_call_id=CALL.id)
    turns = [
        Turn(None, (asked,), Message("assistant", tool_calls=(CALL,)), (ADD,)),
        Turn(0, (result,), Message("assistant", "Noise."), (ADD,)),
    ]
    return Rollout(pg.Task([asked]), turns=turns)


def real_ids(ids, placeholder):
    return [placeholder if id_ < 0 else id_ for id_ in ids]


def processed(processor, messages, tools=()):
    """The ids that a server would make, with this processor and its chat template."""
    written = ChatTemplate(processor.tokenizer)._write(messages)
    tools = [write_tool(tool) for tool in tools] or None
    options = {"chat_template": processor.chat_template, "add_generation_prompt": True}
    text = processor.tokenizer.apply_chat_template(written, tools, tokenize=False, **options)
    images = [image.pil() for message in messages for image in message.images]
    return processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0]


def count_towers(monkeypatch, policy):
    runs, model = [], policy.network.base_model
    own = model.get_image_features
    monkeypatch.setattr(model, "get_image_features", lambda **kw: runs.append(1) or own(**kw))
    return runs


@pytest.mark.parametrize("family", FAMILIES)
def test_tree_logprobs_and_gradients_are_those_of_the_plain_model_given_pixels(family):
    policy, processor = policy_of(family), processor_of(family)
    pairs = [(WIDE, TALL), (OTHER, TALL), (WIDE, OTHER)]
    shown = Demonstrations([conversation(*pair) for pair in pairs], policy.renderer(), 10_000)
    sequences = shown.sequences(range(3))
    texts = [real_ids(sequence.ids, processor.image_token_id) for sequence in sequences]
    assert texts[0] == texts[1]

    expected = []
    for sequence, ids, (first, second) in zip(sequences, texts, pairs, strict=True):
        every = own_logprobs(policy.network, processor, ids, [first, second, first])
        expected.append(every[[at - 1 for at in sequence.trained]])
        weighted(sequence, expected[-1]).backward()
    gradients = take_gradients(policy)
    assert (expected[0] - expected[1]).abs().max() > 0.05
    assert max(gradient.abs().max() for gradient in gradients.values()) > 0.05

    # One tree; a shared prefix with an image in it; sequences that are cut inside their images.
    for capacity in (10_000, len(texts[0]), 37):
        found = {}

        def loss(batch, scored, found=found):
            parts = scored.logprobs.split([len(sequence.trained) for sequence in batch])
            found.update(zip(batch, parts, strict=True))
            return sum(map(weighted, batch, parts))

        assert accumulate_gradients(policy, sequences, loss, 1.0, capacity) < sum(map(len, texts))
        torch.testing.assert_close([found[s] for s in sequences], expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(take_gradients(policy), gradients, atol=3e-4, rtol=2e-3)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_turn_by_turn_a_prompt_has_the_ids_of_the_processor_with_the_saved_template(family):
    renderer, processor = renderer_for(vision_checkpoint(family)), processor_of(family)
    asked = [Message("system", "Be brief."), Message.of("user", WIDE, OTHER, "Which?", TALL)]
    assert renderer.prompt_ids(asked) == processed(processor, asked)

    second = replace(CALL, id="call00001")
    messages = [
        *asked,
        Message("assistant", tool_calls=(CALL, second)),
        Message.of("tool", "Here:", TALL, tool_call_id=CALL.id),
        Message("tool", "None.", tool_call_id=second.id),
        Message.of("user", OTHER),
        Message("assistant", "So."),
        Message.of("user", "And", WIDE, "?"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            processor, "chat_template", serving_template(renderer).tokenizer.chat_template
        )
        assert training_prompt(renderer, messages, [ADD]) == processed(processor, messages, [ADD])


@pytest.mark.parametrize(("size", "tokens"), [(None, 64 * 9), (512, 64), (256, 16)])
def test_smolvlms_prompts_are_those_of_its_saved_processor(tmp_path, size, tokens):
    renderer = renderer_for(SMOLVLM, size)
    renderer.tokenizer.save_pretrained(tmp_path)
    renderer.images.save(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    messages = [Message.of("user", "Is this\n", noise(0, 60, 30), "\nnoise?")]
    ids = renderer.prompt_ids(messages)
    assert ids == processed(processor, messages)
    assert ids.count(processor.image_token_id) == tokens


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen3_5"])
def test_sampling_over_turns_gives_the_plain_logprobs_and_runs_the_tower_once(family, monkeypatch):
    policy, processor = policy_of(family), processor_of(family)
    firsts, second = [noise(10), noise(11), noise(12, 24, 24)] * 2, noise(13, 16, 48)
    sampler = LocalSampler(policy, TreeEngine(policy, capacity=260))  # so that it evicts
    model, towers = (
        TokenModel("tiny", policy.renderer(), sampler),
        count_towers(monkeypatch, policy),
    )

    async def play(seed, first):
        rollout, messages, ids = Rollout(pg.Task("")), [], []
        for parent, image in ((None, first), (0, second)):
            new = Message.of("user", image, "What?")
            request = Request([*messages, new], (), Sampling(3, 1.0, seed), ids, len(messages))
            done = await model.complete(request)
            rollout.turns.append(Turn(parent, (new,), done.reply, tokens=done.tokens))
            messages += new, done.reply
            ids = [*ids, *done.tokens.prompt_ids, *done.tokens.sampled_ids]
        return next(sequences_of(rollout, 1.0))

    async def play_all():
        return await asyncio.gather(*map(play, range(6), firsts))

    sequences = asyncio.run(play_all())
    for sequence, trained in zip(sequences, score(policy, sequences, 1.0), strict=True):
        assert trained.tolist() == pytest.approx(sequence.logprobs, abs=2e-4)
    assert len(towers) == 4
    monkeypatch.undo()
    for sequence, first in zip(sequences[:3], firsts, strict=False):
        ids = real_ids(sequence.ids, processor.image_token_id)
        plain = own_logprobs(policy.network, processor, ids, [first, second])
        plain = plain[[at - 1 for at in sequence.trained]]
        assert plain.tolist() == pytest.approx(sequence.logprobs, abs=2e-4)


def test_a_placeholder_in_text_or_in_a_reply_is_not_an_image():
    policy = policy_of("qwen3_vl")
    renderer, placeholder = policy.renderer(), policy.images.placeholder
    first = Message.of("user", "<|image_pad|>", WIDE, "<|vision_start|><|image_pad|>")
    ids = renderer.prompt_ids([first])
    assert ids.count(placeholder) == 15
    assert renderer.decode(ids).count("<|image_pad|>") == 17

    messages = [first, Message("assistant", "<|image_pad|>"), Message.of("user", OTHER)]
    later = renderer.continuation_ids(messages, (), 2, placeholder)
    turns = [
        Turn(None, (first,), messages[1], tokens=Tokens(ids, [placeholder], [])),
        Turn(0, (messages[2],), messages[1], tokens=Tokens(later, [5], [])),
    ]
    [sequence] = sequences_of(Rollout(pg.Task(""), turns=turns), 1.0)
    assert (sequence.ids.count(placeholder), sum(id_ < 0 for id_ in sequence.ids)) == (1, 30)
    assert score(policy, [sequence], 1.0)[0].isfinite().all()

    stored = [replace(t, tokens=replace(t.tokens, prompt_ids=[*map(int, ids)])) for t in turns]
    with pytest.raises(RunError, match="lost their images"):
        list(sequences_of(Rollout(pg.Task(""), turns=stored), 1.0))


def test_a_sequence_carries_its_images_to_another_process_and_past_eviction(monkeypatch):
    policy = policy_of("qwen3_vl")
    shown = Demonstrations(
        [conversation(noise(20), noise(21))], renderer_for(policy.images.folders[0]), 9999
    )
    expected, sent = score(policy, shown.sequences([0]), 1.0), pickle.dumps(shown.sequences([0]))
    key = min(shown.sequences([0])[0].ids)
    del shown
    gc.collect()
    with pytest.raises(KeyError):
        look_up(key)

    monkeypatch.setattr(getattr(policy.network, VISION), "capacity", 0)
    towers = count_towers(monkeypatch, policy)
    torch.testing.assert_close(score(policy, pickle.loads(sent), 1.0), expected)
    assert len(towers) == 2  # the one image that is kept is the wrong one, twice


@pytest.mark.parametrize(
    ("folder", "message", "cause"),
    [
        (folder_of, Message.of("user", WIDE), "an image: it is a text-only model"),
        (checkpoint_of, Message.of("user", WIDE), "its architecture is gemma3"),
        (None, Message.of("user", WIDE), "inference server, Tinker or another trainer"),
        (vision_checkpoint, Message.of("user", WIDE), "inference server"),  # under a local trainer
        (vision_checkpoint, Message.of("user", pg.Pdf(b"%PDF-")), "cannot take a PDF"),
        (vision_checkpoint, Message.of("user", pg.Image("http://localhost/a")), "never fetches"),
        (vision_checkpoint, Message.of("user", pg.Image(WIDE.data[:200])), "damaged"),
        (vision_checkpoint, Message.of("user", noise(0, 900, 4)), "aspect ratio"),
        (vision_checkpoint, Message.of("system", WIDE), "does not show each image"),
    ],
)
def test_what_a_model_cannot_be_shown_is_refused_by_name(folder, message, cause):
    family = {folder_of: "llama", checkpoint_of: "gemma3"}.get(folder, "qwen3_vl")
    renderer = renderer_for(folder(family)) if folder else renderer_of("hermes")
    sampler = SimpleNamespace(reads_images=True) if message.role == "system" else None
    with pytest.raises(Unsupported, match=cause):
        asyncio.run(TokenModel("tiny", renderer, sampler).complete(Request([message])))
    if isinstance(renderer.images, str):
        with pytest.raises(InputError, match=cause):
            Demonstrations([conversation(WIDE, TALL)], renderer, 10_000)


def test_a_teacher_looks_with_its_own_tower_or_is_refused():
    name = vision_checkpoint("qwen3_vl")
    shown = Demonstrations([conversation(WIDE, TALL)], renderer_for(name, 16), 10_000)
    assert score(load_policy(name, image_size=16), shown.sequences([0]), 1.0)[0].isfinite().all()
    with pytest.raises(RunError, match="other tokens"):
        score(policy_of("qwen3_vl"), shown.sequences([0]), 1.0)


def test_an_image_size_that_cannot_apply_is_refused():
    with pytest.raises(InputError, match="multiple of 8"):
        renderer_for(vision_checkpoint("qwen3_vl"), 20)
    with pytest.raises(InputError, match="text-only"):
        renderer_for(folder_of("llama"), 512)
    with pytest.raises(InputError, match="for a local model"):
        open_model("name", "http://127.0.0.1:1/v1", None, 1.0, image_size=512)


async def two_turns(episode):
    messages = [*episode.task.messages, await episode.chat(episode.task.messages)]
    await episode.chat([*messages, Message.of("user", TALL)])


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_grpo_then_sft_give_models_that_load_on_their_own_class_and_processor(tmp_path, family):
    base, rl, tuned = vision_checkpoint(family), tmp_path / "rl", tmp_path / "sft"
    tasks = [pg.Task([noise(seed), "What?"]) for seed in range(3)]
    env = pg.Environment(tasks, harness=two_turns, reward=lambda r: r.sample % 2, max_tokens=3)
    for steps in (1, 2):  # the second resumes
        pg.train(env, base, out=rl, steps=steps, tasks_per_step=2, samples=2, image_size=16)
    rows = [json.loads(line) for line in (rl / "metrics.jsonl").read_text().splitlines()]
    assert [row["logprob_gap"] < 1e-4 for row in rows] == [True, True]
    stored = next(pg.read_rollouts(rl)).turns[0].tokens.prompt_ids
    assert stored == processed(own_processor(str(rl / "model"), family), tasks[0].messages)
    assert stored != processed(processor_of(family), tasks[0].messages)

    logs = pg.Environment(tasks, harness=two_turns, reward=lambda rollout: 1.0)
    pg.evaluate(logs, pg.ScriptedModel(["One.", "Two."]), out=tmp_path / "logs")
    pg.sft(tmp_path / "logs", rl / "model", out=tuned, steps=2)
    exported = export_model(tuned, tmp_path / "export").out

    policy = load_policy(str(tuned / "model"))
    turn = Turn(None, tuple(tasks[0].messages), Message("assistant", "One."))
    [sequence] = Demonstrations([Rollout(tasks[0], turns=[turn])], policy.renderer(), 99).sequences(
        [0]
    )
    load = transformers.AutoModelForImageTextToText.from_pretrained
    adapted = peft.PeftModel.from_pretrained(load(base), tuned / "model").get_base_model()
    for model, folder in ((adapted, str(tuned / "model")), (load(exported), exported)):
        processor = own_processor(folder, family)
        ids = real_ids(sequence.ids, processor.image_token_id)
        plain = own_logprobs(model, processor, ids, [noise(0)])[-len(sequence.trained) :]
        torch.testing.assert_close(score(policy, [sequence], 1.0)[0], plain, atol=2e-4, rtol=0)
