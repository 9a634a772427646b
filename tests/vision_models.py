"""Tiny random vision-language checkpoints with processors, and transformers' own results."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from random import Random
from unittest import mock

import PIL.Image
import torch
import transformers
from chat_tokenizers import make_tokenizer
from published_models import TEXT
from tiny_models import SHAPE

from pentagym.core.media import Image

_TILED_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILED_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATE = r"""
{%- if tools and NATIVE %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- if m.content is string %}{{ m.content }}
  {%- else %}
    {%- for part in m.content %}
      {{- part.text if part.type == 'text' else '' if m.role == 'system' else 'IMAGE' }}
    {%- endfor %}
  {%- endif %}
  {#- CALLS #}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
_CALLS = r"""
  {%- for c in m.tool_calls %}
    {{- '<tool_call>{"name": "' + c.function.name + '", "arguments": ' }}
    {{- c.function.arguments | tojson ~ '}</tool_call>' }}
  {%- endfor %}"""

_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
_TOWER_2_5 = _TOWER | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
_TOWER_3 = _TOWER_2_5 | {"num_position_embeddings": 16}
_DEEP_TOWER = _TOWER_3 | {"deepstack_visual_indexes": [0, 1]}
_ROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
_QWEN = SHAPE | {"rope_parameters": _ROPE}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = TEXT["qwen3_5_text"] | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}

FAMILIES = {
    "idefics3": (SHAPE | {"model_type": "llama"}, _SIGLIP),
    "smolvlm": (SHAPE | {"model_type": "llama"}, _SIGLIP),
    "qwen2_vl": (_QWEN, _TOWER | {"embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": (_QWEN, _TOWER_2_5 | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (_QWEN | {"head_dim": 8}, _DEEP_TOWER),
    "qwen3_vl_moe": (_QWEN | _EXPERTS | {"head_dim": 8}, _DEEP_TOWER),
    "qwen3_5": (_HYBRID, _TOWER_3),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _TOWER_3),
}


@cache
def vision_checkpoint(family: str) -> str:
    """Qwen's have a tool format of their own, and the others take the plain one."""
    folder = Path(tempfile.mkdtemp(prefix="pentagym-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    qwen, (text, tower) = family.startswith("qwen"), FAMILIES[family]
    image = "<|vision_start|><|image_pad|><|vision_end|>" if qwen else "<image>"
    template = _TEMPLATE.replace("IMAGE", image).replace("NATIVE", str(qwen))
    tokenizer = make_tokenizer(template.replace("{#- CALLS #}", _CALLS * qwen))
    tokens = _QWEN_TOKENS if qwen else _TILED_TOKENS
    tokenizer.add_tokens(tokens, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(tokens)
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    own = dict(zip(names, ids, strict=True)) if qwen else {names[0]: ids[0], "scale_factor": 2}
    shared = {"initializer_range": 0.2, "bos_token_id": None, "pad_token_id": None}
    shared |= {"eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | shared | {"vocab_size": len(tokenizer)},
        vision_config=tower | {"initializer_range": 0.2},
        **own | shared,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if qwen:
        pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        pixels |= {"min_pixels": 64, "max_pixels": 4096}
    else:
        kind = "Idefics3" if family == "idefics3" else "SmolVLM"
        pixels = {"image_processor_type": f"{kind}ImageProcessor", "size": {"longest_edge": 32}}
        pixels |= {"max_image_size": {"longest_edge": 16}}
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return str(folder)


def noise(seed: int, width: int = 40, height: int = 24) -> Image:
    data = Random(seed).randbytes(3 * width * height)
    return Image(PIL.Image.frombytes("RGB", (width, height), data))


@cache
def own_processor(folder: str, family: str):
    """As `AutoProcessor` loads it. Only its video part is left out, which needs torchvision."""
    kind = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        settings = kind.get_processor_dict(folder)[0]
        return kind(
            transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
            transformers.AutoTokenizer.from_pretrained(folder),
            **dict.fromkeys(set(kind.get_attributes()) & {"video_processor"}),
            **{key: settings[key] for key in settings.keys() & {"image_seq_len", "chat_template"}},
        )


def own_logprobs(model, processor, ids: list[int], images: list[Image]):
    """Of `ids[1:]`, from the model's own forward pass over pixel values."""
    inputs = torch.tensor([ids])
    pixels = processor.image_processor([image.pil() for image in images], return_tensors="pt")
    if "image_grid_thw" in pixels:
        pixels["mm_token_type_ids"] = (inputs == processor.image_token_id).int()
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        logits = model(input_ids=inputs, use_cache=False, **pixels).logits[0, :-1]
    finally:
        model.set_attn_implementation(usual)
    return logits.log_softmax(-1)[range(len(logits)), ids[1:]]
