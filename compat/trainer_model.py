"""A tiny Llama that really calls a tool, so that no test has to script the sampled tokens."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from compat.trainer_envs import TASKS, add
from pentagym.core.messages import Message, ToolCall
from pentagym.harness.tools import Tool
from pentagym.models.templates.renderer import Renderer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALL = Message("assistant", tool_calls=(ToolCall("c", "add", '{"a": 2, "b": 3}'),))
ENVS = Path(__file__).with_name("trainer_envs.py")


@cache
def tiny_model() -> Path:
    """With SmolLM2's tokenizer. It calls `add` if it can, and then says 5 or 6, equally often."""
    folder = Path(tempfile.mkdtemp(prefix="pentagym-tiny-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):  # as they are, for old transformers
        shutil.copy(hf_hub_download(SMOL, name), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=2, eos_token_id=2, **shape
    )
    model = transformers.LlamaForCausalLM(config)
    _train(model, list(_examples(Renderer(tokenizer))))
    model.save_pretrained(folder)
    return folder


def _examples(renderer):
    """Ids, and the positions of those to learn."""
    question, tools = TASKS[0].messages, [Tool(add).spec]
    prompt, call = renderer.prompt_ids(question, tools), renderer.reply_ids(CALL, tools)
    result = Message("tool", add(2, 3), tool_call_id="c")
    between = renderer.continuation_ids([*question, CALL, result], tools, 2, call[-1])
    brief = renderer.prompt_ids([Message("system", "Be brief."), *question])
    yield prompt + call, range(len(prompt), len(prompt + call))
    for before in (prompt + call + between, brief):
        for answer in "56":
            ids = before + renderer.reply_ids(Message("assistant", answer))
            yield ids, range(len(before), len(ids))


def _train(model, examples, steps=200):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        hidden, targets = [], []
        for ids, positions in examples:
            hidden.append(model.model(torch.tensor([ids]))[0][0, [at - 1 for at in positions]])
            targets += [ids[at] for at in positions]
        logits = model.lm_head(torch.cat(hidden))
        torch.nn.functional.cross_entropy(logits, torch.tensor(targets)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
