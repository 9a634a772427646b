"""Stands in for vLLM, which needs a GPU, behind TRL's real generation and client code.

It samples from a copy of the model that has only the weights which TRL has sent it. In TRL, only
the check that vLLM is installed and the NCCL transfer of the weights are replaced.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace as Fields

import torch
from transformers import AutoModelForCausalLM
from trl.generation import vllm_client, vllm_generation


class Engine:
    def __init__(self, model):
        self.network = AutoModelForCausalLM.from_pretrained(model)
        self.batches = []
        worker = Fields(model_runner=Fields(model=self))
        self.llm_engine = Fields(
            model_config=Fields(max_model_len=1024), model_executor=Fields(driver_worker=worker)
        )

    def load_weights(self, weights):
        for name, tensor in weights:
            self.network.get_parameter(name).data.copy_(tensor)

    def reset_prefix_cache(self):
        pass

    @torch.no_grad()
    def sample(self, prompt, params):
        ids, logprobs = [], []
        while len(ids) < params["max_tokens"] and not {*ids[-1:]} & {*params["stop_token_ids"]}:
            logits = self.network(torch.tensor([prompt + ids]), logits_to_keep=1).logits[0, -1]
            chances = torch.log_softmax(logits / params["temperature"], -1)
            ids.append(int(torch.multinomial(chances.exp(), 1)))
            logprobs.append(float(chances[ids[-1]]))
        return ids, logprobs

    def generate(self, prompts, sampling_params, use_tqdm):
        """As `vllm.LLM.generate`."""
        self.batches.append(len(prompts))
        outputs = []
        for prompt in (row["prompt_token_ids"] for row in prompts):
            ids, logprobs = self.sample(prompt, sampling_params)
            chances = [{i: Fields(logprob=p, rank=1)} for i, p in zip(ids, logprobs, strict=True)]
            sampled = Fields(token_ids=ids, logprobs=chances)
            outputs.append(Fields(prompt_token_ids=prompt, outputs=[sampled]))
        return outputs

    def completions(self, body):
        """As `POST /v1/completions`."""
        self.batches.append(len(body["prompt"]))
        for prompt in body["prompt"]:
            ids, logprobs = self.sample(prompt, body)
            tokens = [f"token_id:{id_}" for id_ in ids]
            chances = {
                "tokens": tokens,
                "token_logprobs": logprobs,
                "top_logprobs": [None] * len(ids),
            }
            yield {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": chances}


def install(model, mode):
    """The engine, and the settings of GRPOConfig that lead to it."""
    engine = Engine(model)
    for module in (vllm_client, vllm_generation):
        module.is_vllm_available = lambda min_version=None: min_version is None
    if mode == "colocate":
        vllm_generation.LLM, vllm_generation.SamplingParams = lambda **_: engine, dict
        return engine, {"use_vllm": True, "vllm_mode": mode}
    client = vllm_client.VLLMClient
    client.init_communicator = lambda self, device: None
    client.update_named_params = lambda self, metadata, weights: engine.load_weights(weights)
    return engine, {"use_vllm": True, "vllm_mode": mode, "vllm_server_base_url": _serve(engine)}


def _serve(engine):
    served = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
    about = {"data": [{"id": "tiny"}], "vllm_config": {"model_config": served}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, answer=about):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked = self.path == "/v1/completions"
            self.do_GET({"choices": list(engine.completions(json.loads(body)))} if asked else {})

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"
