"""An endless task set with a harness of its own. The policy's word picks what goes wrong."""

import asyncio
import itertools

import openai
import verifiers.v1 as vf

__all__ = ["MoodsHarness", "MoodsTaskset"]


class MoodsTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=0.5)
    async def length(self, trace: vf.Trace) -> float:
        if trace.last_reply == "raise":
            raise KeyError("no such answer")
        await asyncio.sleep(3600 * (trace.last_reply == "stall"))
        return float("nan") if trace.last_reply == "nan" else len(trace.last_reply)


class MoodsConfig(vf.TasksetConfig):
    words: tuple[str, ...] = ("hello",)


class MoodsTaskset(vf.Taskset[MoodsTask, MoodsConfig]):
    INFINITE = True

    def load(self):
        for word in itertools.cycle(self.config.words):
            yield MoodsTask(vf.TaskData(prompt=f"Say {word}"), self.config.task)


class MoodsHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            while True:
                reply = await client.chat.completions.create(model=ctx.model, messages=messages)
                if (word := reply.choices[0].message.content) != "more":
                    return vf.ProgramResult(int(word == "outage"), "", "the sandbox is gone")
                messages += [{"role": "assistant", "content": word}, messages[0]]
