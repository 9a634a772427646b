"""Markup that a model writes and its template does not: Granite 3.2's and Hunyuan's."""

from functools import cache

import pytest
from chat_tokenizers import ADD, make_tokenizer, template_of

from pentagym.core.messages import Message, ToolCall
from pentagym.models.templates.arguments import with_template_args
from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.stored.serving import serving_template

OPEN, CLOSE = "Here is my thought process:", "Here is my response:"
# Each has what its model's template is known by.
TEMPLATES = {
    "granite": (
        f"{{% if thinking %}}Think after '{OPEN}', and answer after '{CLOSE}'.{{% endif %}}"
        + template_of("gemma")
    ),
    "hunyuan": (
        "{% set unused = ''.split('<answer>'), '助手：' %}"
        + template_of("hermes")
        + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}"
    ),
}
QUESTION = [Message("user", "Sum?")]


@cache
def renderer_of(family, thinks=True):
    switch = {"thinking" if family == "granite" else "enable_thinking": thinks}
    return Renderer(with_template_args(make_tokenizer(TEMPLATES[family]), switch))


def read(renderer, text, tools=()):
    ids = renderer.tokenizer.encode(text, add_special_tokens=False)
    return renderer.parse(ids, renderer.prompt_ids(QUESTION, tools), QUESTION, tools)


@pytest.mark.parametrize(
    ("family", "thinks", "text", "reasoning", "content"),
    [
        ("granite", True, f"{OPEN}\n\nNot 3.\n\n{CLOSE}\n\n4", "Not 3.", "4"),
        ("granite", True, "Here's my thought process: Not 3. Here's my response: 4", "Not 3.", "4"),
        ("granite", True, f"Not 3.\n{CLOSE} Say '{CLOSE}'", "Not 3.", f"Say '{CLOSE}'"),
        ("granite", True, f"{OPEN} Is it 3", "Is it 3", ""),
        ("granite", True, "4", "", "4"),
        ("granite", False, f"{OPEN} it is 4.", "", f"{OPEN} it is 4."),
        ("hunyuan", True, "<think>\nNot 3.\n</think>\n<answer>\n4\n</answer>", "Not 3.", "4"),
        ("hunyuan", True, "<think>\n\n</think>\n<answer>\n助手：4", "", "4"),
        ("hunyuan", False, "<answer>\n4\n</answer>", "", "4"),
        ("hunyuan", False, "<answer>\n<answer>4</answer>.\n</answer>", "", "<answer>4</answer>."),
        ("hunyuan", False, "<answer>\nUse an <answer> tag.\n</answer>", "", "Use an <answer> tag."),
        ("hunyuan", False, "So <answer>4</answer>", "", "So <answer>4</answer>"),
    ],
)
def test_the_reply_is_the_answer_alone(family, thinks, text, reasoning, content):
    renderer = renderer_of(family, thinks)
    assert renderer.traits.thinks is thinks
    assert read(renderer, text) == Message("assistant", content, reasoning=reasoning)


@pytest.mark.parametrize(
    ("family", "thinks", "target"),
    [
        ("granite", True, f"{OPEN}\nNot 3.\n\n{CLOSE}\n4"),
        ("hunyuan", True, "<think>\nNot 3.\n</think>\n<answer>\n4\n</answer>"),
        ("hunyuan", False, "<answer>\n4\n</answer>"),
    ],
)
def test_targets_have_the_markup_and_the_saved_template_agrees(family, thinks, target):
    renderer = renderer_of(family, thinks)
    ids = renderer.reply_ids(Message("assistant", "4", reasoning="Not 3."))
    assert renderer.decode(ids[:-1]) == target
    calling = Message("assistant", "Wait.", (ToolCall("call00000", "add", '{"a": 1}'),))
    assert read(renderer, renderer.decode(renderer.reply_ids(calling, [ADD])), [ADD]) == calling
    assert serving_template(renderer).exact
