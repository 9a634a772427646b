"""The official clients behind one face, each keeping its history as its own docs show.

They check every response and event against their own models of the API.
"""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anthropic
import openai

from pentagym.core.messages import Message, ToolCall, ToolSpec
from pentagym.core.rollout import Usage
from pentagym.gateway.server import Gateway
from pentagym.models.controls import emulate_controls
from pentagym.models.protocols import ChatModel, Completion

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = ToolSpec("weather", "The weather in a city.", SCHEMA)
CALLS = (
    ToolCall("call_a", "weather", '{"city":"Zürich"}'),
    ToolCall("call_b", "weather", '{"city":"東京"}'),
)
SYSTEM, QUESTION = "Be brief.", "Where is it warmer?\n\ndata: [DONE]"
ASKING = Message("assistant", "Looking.", CALLS)
ANSWER = Message("assistant", "東京,\n\nby far.")


class Model(ChatModel):
    """Gives each reply in turn, and the last for ever. An exception is raised."""

    def __init__(self, *replies):
        self.replies, self.requests = replies, []

    def describe(self):
        return {"model": "org/policy"}

    async def complete(self, request):
        return await emulate_controls(request, self._sample)

    async def _sample(self, request):
        self.requests.append(request)
        reply = self.replies[min(len(self.requests), len(self.replies)) - 1]
        reply = await reply(request) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return reply if isinstance(reply, Completion) else Completion(reply, usage=Usage(11, 7))

    async def close(self):
        pass


@asynccontextmanager
async def serving(model, **options):
    gateway = Gateway(**options)
    await gateway.start()
    try:
        yield gateway, gateway.register(model)
    finally:
        await gateway.close()
        await model.close()


@dataclass
class Said:
    text: str
    calls: list
    stop: str
    usage: tuple


class Agent:
    def __init__(self, url, key, stream=False):
        self.stream, self.history = stream, [{"role": "user", "content": QUESTION}]
        self.client = self.library(
            base_url=url + self.suffix, api_key=key, max_retries=0, _strict_response_validation=True
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def solve(self):
        first = await self.ask()
        self.answer([(id_, f"Mild in {arguments['city']}") for id_, _, arguments in first.calls])
        return first, await self.ask()


class Chat(Agent):
    library, suffix, errors = openai.AsyncOpenAI, "/v1", openai
    stops = {"calls": "tool_calls", "end": "stop", "cut": "length"}  # noqa: RUF012

    async def ask(self, **more):
        function = {"name": "weather", "description": WEATHER.description, "parameters": SCHEMA}
        request = {
            "model": "any",
            "messages": [{"role": "system", "content": SYSTEM}, *self.history],
            "tools": [{"type": "function", "function": function}],
        } | more
        if self.stream:
            request["stream_options"] = {"include_usage": True}
            async with self.client.chat.completions.stream(**request) as stream:
                await stream.until_done()
                response = stream.current_completion_snapshot
        else:
            response = await self.client.chat.completions.create(**request)
        choice, usage = response.choices[0], response.usage
        self.history.append(choice.message)
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments))
            for call in choice.message.tool_calls or ()
        ]
        cache = usage.prompt_tokens_details
        self.cache = cache.cached_tokens, cache.cache_write_tokens
        counts = usage.prompt_tokens, usage.completion_tokens
        return Said(choice.message.content or "", calls, choice.finish_reason, counts)

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": i, "content": t} for i, t in results]


class Responses(Agent):
    library, suffix, errors = openai.AsyncOpenAI, "/v1", openai
    stops = {"calls": "completed", "end": "completed", "cut": "incomplete"}  # noqa: RUF012

    async def ask(self, **more):
        tool = {"name": "weather", "description": WEATHER.description, "parameters": SCHEMA}
        request = {
            "model": "any",
            "instructions": SYSTEM,
            "input": self.history,
            "tools": [{"type": "function", **tool}],
        } | more
        if self.stream:
            async with self.client.responses.stream(**request) as stream:
                events = [event async for event in stream]
            response = events[-1].response
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == response.output_text
            assert [event.sequence_number for event in events] == list(range(len(events)))
        else:
            response = await self.client.responses.create(**request)
        self.history += response.output
        calls = [
            (item.call_id, item.name, json.loads(item.arguments))
            for item in response.output
            if item.type == "function_call"
        ]
        cache = response.usage.input_tokens_details
        self.cache = cache.cached_tokens, cache.cache_write_tokens
        counts = response.usage.input_tokens, response.usage.output_tokens
        return Said(response.output_text, calls, response.status, counts)

    def answer(self, results):
        kind = {"type": "function_call_output"}
        self.history += [kind | {"call_id": id_, "output": text} for id_, text in results]


class Anthropic(Agent):
    library, suffix, errors = anthropic.AsyncAnthropic, "", anthropic
    stops = {"calls": "tool_use", "end": "end_turn", "cut": "max_tokens"}  # noqa: RUF012

    async def ask(self, **more):
        tool = {"name": "weather", "description": WEATHER.description, "input_schema": SCHEMA}
        request = {"model": "any", "system": SYSTEM, "messages": self.history, "tools": [tool]}
        request |= {"max_tokens": 100} | more
        if self.stream:
            async with self.client.messages.stream(**request) as stream:
                response = await stream.get_final_message()
        else:
            response = await self.client.messages.create(**request)
        self.history.append({"role": "assistant", "content": response.content})
        text = "".join(block.text for block in response.content if block.type == "text")
        calls = [(b.id, b.name, b.input) for b in response.content if b.type == "tool_use"]
        usage = response.usage
        self.cache = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        counts = usage.input_tokens + sum(self.cache), usage.output_tokens
        return Said(text, calls, response.stop_reason, counts)

    def answer(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in results]
        self.history.append({"role": "user", "content": blocks})


AGENTS = {"chat": Chat, "responses": Responses, "anthropic": Anthropic}
