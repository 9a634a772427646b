"""Tiny random models of several architectures, saved as real model folders."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from chat_tokenizers import make_tokenizer

from pentagym.models.local.policy import load_policy
from pentagym.models.local.tree.long_rope import long_rope_threshold

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = len(make_tokenizer(TEMPLATE))
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
ON_TREE = {
    "llama": SHAPE,
    "qwen2": SHAPE,
    "qwen3": SHAPE | {"head_dim": 8},
    "mistral": SHAPE | {"sliding_window": None},
    "granite": SHAPE | {"logits_scaling": 4.0, "attention_multiplier": 0.2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_neox": SHAPE,
    "mistral:sliding": SHAPE | {"sliding_window": 24},
    "gemma2": SHAPE | {"head_dim": 8, "sliding_window": 24, "attn_logit_softcapping": 0.5},
}
PLAIN = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "max_position_embeddings": 512},
}
VARIANTS = {
    "llama:tied": SHAPE | {"tie_word_embeddings": True},
    "llama:biased": SHAPE | {"num_hidden_layers": 3, "attention_bias": True, "mlp_bias": True},
    "qwen3:mixed": SHAPE
    | {"num_hidden_layers": 4, "head_dim": 16, "use_sliding_window": True, "sliding_window": 24}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}


@cache
def folder_of(family: str) -> str:
    folder = Path(tempfile.mkdtemp(prefix="pentagym-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    tokenizer = make_tokenizer(TEMPLATE)
    config = transformers.AutoConfig.for_model(
        family.partition(":")[0],
        vocab_size=VOCABULARY,
        initializer_range=0.2,  # large enough that attention, and so the mask, matters
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
        **(ON_TREE | PLAIN | VARIANTS)[family],
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trainable_policy(family: str, *, full: bool = False):
    """With an adapter that is not zero, so that it affects the results."""
    policy = load_policy(folder_of(family), lora_rank=None if full else 4, full=full)
    if not full:
        shake(policy)
    return policy


def shake(policy, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight += 0.02 * torch.randn(weight.shape, generator=generator).to(weight.device)
    policy.version += 1


def plain_logprobs(policy, ids: list[int], temperature: float = 1.0):
    """The yardstick: one sequence through transformers' own eager attention and head."""
    network, usual = policy.network, policy.network.config._attn_implementation
    inputs = torch.tensor([ids[:-1]], device=network.device)
    network.set_attn_implementation("eager")
    try:
        logits = network(input_ids=inputs, use_cache=False).logits[0]
        if (short := long_rope_threshold(network)) and short < len(logits):
            early = network(input_ids=inputs[:, :short], use_cache=False).logits[0]
            logits = torch.cat([early, logits[short:]])  # as `generate` would have had them
    finally:
        network.set_attn_implementation(usual)
    return torch.log_softmax(logits.float() / temperature, -1)[range(len(ids) - 1), ids[1:]]
