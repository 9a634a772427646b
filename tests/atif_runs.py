"""A run with all that ATIF has no plain place for."""

from agent_scripts import ScriptedSampler, tool_call

import pentagym as pg


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def harness(episode):
    await pg.ToolLoop([add], system="Be exact.", max_turns=2)(episode)
    if episode.task.id == "forks":
        await episode.chat(
            [*episode.rollout.messages[:-1], {"role": "user", "content": "Sure?"}],
            tools=episode.rollout.turns[0].tools,
        )


def script(prompt):
    if "Sure?" in prompt:
        return "Yes."
    if "broken" in prompt:
        return '<tool_call>{"name": "add", "arguments": {"a": </tool_call>'
    return "5" if "tool_response" in prompt else "<think>Add.</think>" + tool_call("add", a=2, b=3)


def reward(rollout):
    if rollout.task.id == "fails":
        raise RuntimeError("no judge")
    return pg.Score(float(rollout.reply == rollout.task.answer), {"turns": len(rollout.turns)})


def make_run(out):
    names = ["../plain é", "forks", "broken", "fails"]
    tasks = [{"id": name, "prompt": f"{name}: 2 + 3?", "answer": 5} for name in names]
    env = pg.Environment(tasks, harness=harness, reward=reward)
    pg.evaluate(env, ScriptedSampler(script).model, out=out)
    return {rollout.task.id: rollout for rollout in pg.read_rollouts(out)}
