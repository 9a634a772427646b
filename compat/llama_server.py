"""llama.cpp's own server from conda-forge, and a Llama model written as GGUF for it."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import pytest
import torch
import transformers

from bench.common import INSTALL_TIMEOUT, PEERS, run
from pentagym.system.peers import table


def llama_server():
    needs = table().environments["llama.cpp"]
    folder = PEERS / needs.folder
    if not (folder / "bin/llama-server").exists():
        if not shutil.which("micromamba"):
            pytest.skip("llama.cpp is installed with micromamba")
        create = ["micromamba", "create", "-y", "-p", folder, "-c", "conda-forge"]
        run([*create, *needs.install], timeout=INSTALL_TIMEOUT)
    return folder / "bin/llama-server"


def write_gguf(name, path):
    """In fp32, for a model with SmolLM's tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(name))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's halves against each other, llama.cpp its neighbours.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer):
    ids, kinds = range(len(tokenizer)), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


@contextmanager
def serving(model, context):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [llama_server(), "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--offline", "--threads", "1", "--parallel", "1", "--ctx-size", str(context)]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    url, direct = f"http://127.0.0.1:{port}", urllib.request.ProxyHandler({})
    with (log := model.with_suffix(".log")).open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        for _ in range(600):
            assert process.poll() is None, log.read_text()[-2000:]
            with suppress(OSError), urllib.request.build_opener(direct).open(f"{url}/health"):
                break
            time.sleep(0.2)
        yield url
    finally:
        process.kill()
        process.wait()
