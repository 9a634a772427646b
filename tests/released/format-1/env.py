"""The environment of the stored runs. A resumed run must have the same, so it never changes."""

import pentagym as pg


def add(a: int, b: int) -> int:
    """Add two integers."""
    if a == 3:
        raise pg.Failure("The adder is down.")
    return a + b


def correct(rollout):
    right = rollout.reply == rollout.task.answer
    return pg.Score(float(right), reasons={"why": "It is the sum." if right else "It is not."})


def varied(rollout):
    return float(rollout.task.answer == "10" or sum(rollout.reply.encode()) % 2)


async def two_conversations(episode):
    await episode.chat("Hi")
    await episode.chat(episode.task.messages)


def script(messages):
    number = int(messages[0].content.split()[0])
    if messages[-1].role == "tool":
        return messages[-1].content if number else "zéro"
    return {"name": "add", "arguments": {"a": number, "b": 10}}


SUMS = [{"prompt": f"{n} + 10", "answer": str(n + 10), "level": n % 2} for n in range(6)]
tools = pg.Environment(SUMS[:4], harness=pg.ToolLoop([add]), reward=pg.Rubric({correct: 1}))
branches = pg.Environment(
    SUMS[:4], eval_tasks=SUMS[4:], harness=two_conversations, reward=varied, max_tokens=3
)
