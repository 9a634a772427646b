"""Our side: a tool loop with state and a reward that can fail, and a harness of its own."""

import pentagym as pg


class Adder:
    def __init__(self):
        self.calls = 0

    @pg.tool
    def add(self, a: int, b: int) -> int:
        """Add two integers."""
        self.calls += 1
        return a + b


def correct(rollout):
    if rollout.task.id == "13":
        raise ConnectionError("the grader is down")
    return (rollout.reply == rollout.task.answer) - rollout.state.calls / 8


async def three_turns(episode):
    messages = episode.task.messages
    for _ in range(3):
        messages += [await episode.chat(messages), {"role": "user", "content": "Go on."}]


def length(rollout):
    return sum(len(turn.reply.content) for turn in rollout.turns) / 100


tasks = [{"id": n, "prompt": f"Add {n} and 2.", "answer": n + 2} for n in range(10, 16)]
sums = pg.Environment(tasks, harness=pg.ToolLoop([Adder], system="Use the tool."), reward=correct)
chat = pg.Environment(["Ramble.", "Ramble on."], harness=three_turns, reward=length)
env = pg.mix({"sums": sums, "chat": chat})
