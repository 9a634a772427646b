"""Random models in the shapes of published ones, and their tokenizer, built without a download."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|im_start|>", "<|im_end|>"]


def _shape(layers, width, inner, heads, key_heads, head_dim, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
    }


_SMALL = _shape(2, 64, 128, 4, 2, 32, 256 + len(_SPECIAL))
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
CONFIGS = {
    "0.6b": ("qwen3", _shape(28, 1024, 3072, 16, 8, 128, 151_936)),
    "4b": ("qwen3", _shape(36, 2560, 9728, 32, 8, 128, 151_936)),
    "small": ("qwen3", _SMALL),
    "hybrid": ("qwen3_5_text", _SMALL | _HYBRID),
    "experts": ("qwen3_moe", _SMALL | _EXPERTS),
}


@dataclass(frozen=True)
class Models:
    scratch: Path
    tiny: bool

    def config(self, name: str):
        family, shape = CONFIGS[name]
        if self.tiny:  # it keeps the tokenizer's added words
            shape = shape | _SMALL | {"vocab_size": min(shape["vocab_size"], 2000)}
        return transformers.AutoConfig.for_model(
            family,
            **shape,
            # Logits then have a deviation of 1, so that a wrong context shows in them.
            initializer_range=shape["hidden_size"] ** -0.5,
            max_position_embeddings=32_768,
            tie_word_embeddings=True,
            eos_token_id=shape["vocab_size"] - 1,
        )

    def folder(self, name: str) -> str:
        """The first process that asks writes it."""
        folder, config = self.scratch / name, self.config(name)
        with FileLock(self.scratch / f"{name}.lock"):
            if not (folder / "tokenizer.json").exists():
                torch.manual_seed(0)
                with torch.device(DEVICE):
                    build = transformers.AutoModelForCausalLM.from_config
                    build(config, dtype=torch.bfloat16).save_pretrained(folder)
                _tokenizer(config.vocab_size).save_pretrained(folder)
        return str(folder)


def _tokenizer(size: int):
    """A prompt has a token for each byte. The other ids are words, which only a model writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [f"Ġ{number}" for number in range(size - len(alphabet) - len(_SPECIAL))]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet + words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL[-1], chat_template=_TEMPLATE
    )
