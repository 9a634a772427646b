"""A real model behind the routes of vLLM 0.35 or SGLang 1.0, as their source defines them.

It shares no code with Pentagym's samplers: it runs transformers' own forward pass, with adapters
that peft loads from the path it is given. Like the real ones, it fills in a sampling parameter
that is left out with a value that would spoil training.
"""

import asyncio
import copy
import json
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import peft
import torch
import transformers
from aiohttp import web

from pentagym.system.listener import Access, listen

DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


class Refused(Exception):
    pass


class InferenceServer:
    """`flaws` are ways in which real servers go wrong, or are started wrongly."""

    def __init__(self, folder, kind="vllm", *flaws, context=512, port=0):
        self.kind, self.flaws, self.context, self.port = kind, set(flaws), context, port
        self.name = str(folder)
        self.base = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.adapters, self.loaded, self.calls, self.most_adapters = {}, [], [], 0

    @contextmanager
    def running(self):
        """In a thread. Leaving drops its connections and its adapters; it can be entered again."""
        ready, state = threading.Event(), {}

        async def main():
            state.update(loop=asyncio.get_running_loop(), stop=asyncio.Event())
            async with self.listening():
                ready.set()
                await state["stop"].wait()

        thread = threading.Thread(target=lambda: asyncio.run(main()), daemon=True)
        thread.start()
        assert ready.wait(60)
        try:
            yield self
        finally:
            state["loop"].call_soon_threadsafe(state["stop"].set)
            thread.join()
            self.adapters = {}

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @asynccontextmanager
    async def listening(self):
        routes = {"/v1/models": self.models, "/tokenize": self.tokenize}
        if self.kind == "vllm":
            prefix, routes["/v1/completions"] = "/v1", self.completions
        else:
            prefix, routes["/generate"] = "", self.generate
        if "no lora" not in self.flaws:
            routes[f"{prefix}/load_lora_adapter"] = self.load
            routes[f"{prefix}/unload_lora_adapter"] = self.unload
        handlers = {path: handler(function, self.flaws) for path, function in routes.items()}
        async with listen(handlers, Access(port=self.port)) as url:
            self.port = int(url.rpartition(":")[2])
            yield

    def models(self, _):
        cards = [{"id": self.name, "max_model_len": self.context, "parent": None}]
        cards += [
            {"id": name, "max_model_len": None, "parent": self.name} for name in self.adapters
        ]
        return {"object": "list", "data": [card | {"owned_by": self.kind} for card in cards]}

    def tokenize(self, body):
        special = body.get("add_special_tokens", True)
        ids = self.tokenizer.encode(body["prompt"], add_special_tokens=special)
        return {"tokens": [i + ("other tokenizer" in self.flaws) for i in ids], "count": len(ids)}

    def load(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise Refused(400, f"The lora adapter '{name}' has already been loaded.")
        if not Path(path, "adapter_config.json").exists():
            raise Refused(404, f"No adapter found for {path}")
        model = peft.PeftModel.from_pretrained(copy.deepcopy(self.base), path).merge_and_unload()
        self.loaded.append((name, model))
        if "stale" in self.flaws and len(self.loaded) > 2:
            model = self.loaded[-2][1]
        self.adapters[name] = self.base if "ignores adapter" in self.flaws else model
        self.most_adapters = max(self.most_adapters, len(self.adapters))
        return self.done(f"LoRA adapter '{name}' added successfully.")

    def unload(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            raise Refused(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return self.done("removed successfully.")

    def done(self, words):
        return f"Success: {words}" if self.kind == "vllm" else {"success": True}

    def completions(self, body):
        if body["model"] not in (self.name, *self.adapters):
            raise Refused(404, f"The model `{body['model']}` does not exist.")
        prompt, most = body["prompt"], body.get("max_tokens", 16)
        ids, logprobs, finish = self.draw(body["model"], prompt, most, body.get("seed"), body)
        choice = {"text": self.tokenizer.decode(ids), "finish_reason": finish}
        if body.get("return_token_ids") and "no ids" not in self.flaws:
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        choice["logprobs"] = None if body.get("logprobs") is None else {"token_logprobs": logprobs}
        return {"choices": [choice], "usage": {"prompt_tokens": self.prompt_tokens(prompt)}}

    def generate(self, body):
        adapter, prompt, how = body.get("lora_path"), body["input_ids"], body["sampling_params"]
        if adapter is not None and adapter not in self.adapters:
            raise Refused(400, f"Got LoRA adapter that has never been loaded: {adapter}")
        most, seed = how.get("max_new_tokens", 128), how.get("sampling_seed")
        ids, logprobs, finish = self.draw(adapter, prompt, most, seed, how)
        meta = {"finish_reason": {"type": finish}, "prompt_tokens": self.prompt_tokens(prompt)}
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [
                [p, i, None] for p, i in zip(logprobs, ids, strict=False)
            ]
        reply = {"text": self.tokenizer.decode(ids), "meta_info": meta}
        return reply if "no ids" in self.flaws else reply | {"output_ids": ids}

    def prompt_tokens(self, prompt):
        return len(prompt) - ("cuts prompts" in self.flaws)

    @torch.no_grad()
    def draw(self, name, prompt, most, seed, given):
        how = DEFAULTS | given
        if (how["top_k"], how["top_p"], how["repetition_penalty"]) not in ((0, 1, 1), (-1, 1, 1)):
            raise Refused(400, "This test server samples from the whole distribution only.")
        if len(prompt) + most > self.context:
            raise Refused(400, f"This model's maximum context length is {self.context} tokens.")
        self.calls.append((name, list(prompt)))
        model, heat = self.adapters.get(name, self.base), how["temperature"]
        stops = {*given.get("stop_token_ids", ()), self.tokenizer.eos_token_id}
        generator = torch.Generator().manual_seed(seed or 0)
        ids, logprobs = [], []
        while len(ids) < (min(most, 2) if "own limit" in self.flaws else most):
            logits = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            scaled = torch.log_softmax(logits / (heat or 1), -1)
            drawn = (
                torch.multinomial(scaled.exp(), 1, generator=generator) if heat else logits.argmax()
            )
            ids.append(int(drawn))
            shown = torch.log_softmax(logits, -1) if "raw logprobs" in self.flaws else scaled
            noise = 0.03 * torch.randn((), generator=generator) if "bf16" in self.flaws else 0
            noise -= float("wrong when long" in self.flaws and len(prompt) > 200)
            logprobs.append(float(shown[ids[-1]] + noise))
            if ids[-1] in stops:
                break
        finish = "stop" if ids[-1] in stops else "length"
        return ids, logprobs[: -1 if "short logprobs" in self.flaws else None], finish


def handler(function, flaws):
    async def handle(request):
        while "hangs" in flaws:
            await asyncio.sleep(0.01)
        try:
            reply = function(await request.json() if request.method == "POST" else None)
        except Refused as refusal:
            status, message = refusal.args
            return web.json_response({"error": {"message": message}}, status=status)
        return web.Response(text=reply if isinstance(reply, str) else json.dumps(reply))

    return handle


async def serve_until_killed(folder, kind, port):
    async with InferenceServer(folder, kind, port=int(port)).listening():
        print("ready", flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve_until_killed(*sys.argv[1:]))
