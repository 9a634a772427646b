"""An OpenAI Agents SDK agent, in this process. Needs: pip install openai-agents

pentagym eval examples/agents/agents_sdk.py --model NAME --base-url URL
"""

from contextlib import suppress

from agents import (
    Agent,
    ModelBehaviorError,
    OpenAIProvider,
    RunConfig,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

import pentagym as pg

set_tracing_disabled(True)  # or the SDK sends every run to OpenAI


@function_tool
def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


agent = Agent("Calculator", instructions="Use the tool. Reply with the number.", tools=[multiply])


async def harness(episode: pg.Episode) -> None:
    async with (
        episode.connect(max_turns=6) as link,
        AsyncOpenAI(base_url=link.base_url, api_key=link.api_key) as client,
    ):
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
        # A call to a tool that does not exist is the policy's mistake, so it should be scored.
        with suppress(ModelBehaviorError):
            result = await Runner.run(agent, episode.task.prompt, run_config=config)
            link.output = result.final_output


env = pg.Environment(
    [{"prompt": f"What is {n} x 389?", "answer": n * 389} for n in range(101, 121)],
    harness=harness,
    reward=pg.reward.exact_match,
)
