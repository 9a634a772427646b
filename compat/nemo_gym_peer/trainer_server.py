"""What NeMo RL puts behind Gym's model server, on a CPU: a chat endpoint that works in ids."""

import asyncio
import threading
from contextlib import AsyncExitStack, contextmanager
from itertools import count

from aiohttp import web

from pentagym.core.dialects import chat
from pentagym.core.dialects.base import ApiResponse
from pentagym.models.protocols import Sampling
from pentagym.system.listener import Access, listen

VLLM_ONLY = ("logprobs", "top_logprobs", "return_tokens_as_token_ids")


class TrainerServer:
    """`script` gives a reply to the messages, or None to have `model` sample one."""

    def __init__(self, model, script):
        self.model, self.script, self.seeds = model, script, count()
        self.asked, self.sampled = [], []

    async def handle(self, request):
        body = await request.json()
        call = chat.read_request({k: v for k, v in body.items() if k not in VLLM_ONLY})
        prompt, renderer = self.prompt_ids(body, call), self.model.renderer
        self.asked.append((call.temperature, call.controls.top_p, call.max_tokens))
        if (reply := self.script(call.messages)) is not None:
            ids, stop = renderer.reply_ids(reply, call.tools), "end"
            logprobs = [0.0] * len(ids)
        else:
            sampling = Sampling(call.max_tokens or 4, call.temperature, next(self.seeds))
            sample = await self.model.sampler.sample(prompt, sampling, renderer.stop_ids)
            ids, logprobs, stop = sample.ids, sample.logprobs, sample.stop
            reply = renderer.parse(ids, prompt, call.messages, call.tools, cut=stop != "end")
        self.sampled.append((prompt, ids, logprobs))
        response = chat.write_response(call, ApiResponse(reply, stop, len(prompt), len(ids)))
        response["choices"][0]["message"] |= {
            "prompt_token_ids": prompt,
            "generation_token_ids": ids,
            "generation_log_probs": logprobs,
        }
        return web.json_response(response)

    def prompt_ids(self, body, call):
        """It keeps no state: earlier ids survive only if the caller sends them back."""
        renderer = self.model.renderer
        for known, message in reversed(list(enumerate(body["messages"], 1))):
            if "prompt_token_ids" in message:
                ids = message["prompt_token_ids"] + message["generation_token_ids"]
                return ids + renderer.continuation_ids(call.messages, call.tools, known, ids[-1])
        return renderer.prompt_ids(call.messages, call.tools)

    @contextmanager
    def running(self):
        loop, stack = asyncio.new_event_loop(), AsyncExitStack()
        stack.push_async_callback(self.model.close)
        listening = listen({"/v1/chat/completions": self.handle}, Access())
        self.url = loop.run_until_complete(stack.enter_async_context(listening)) + "/v1"
        threading.Thread(target=loop.run_forever, daemon=True).start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
