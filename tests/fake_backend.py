"""A back end in plain Python. As a script, it checks that SFT and RL on it import no torch.

Its model has one weight: the log-odds of replying "y" and not "n".
"""

import json
import math
import sys
from importlib import import_module
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pentagym as pg
from pentagym.models.protocols import Sample
from pentagym.trainer.tracking.metrics import Update


class Characters:
    stop_ids, traits = frozenset(), SimpleNamespace(was_plain=False, thinks=False)
    images = None  # nothing is refused

    def prompt_ids(self, messages, tools):
        return list(messages[-1].content.encode())

    def reply_ids(self, reply, *context):
        return list(reply.content.encode())

    def parse(self, ids, *context, cut=False):
        return pg.Message("assistant", bytes(ids).decode())


class FakeBackend:
    renderer, context, computed = Characters(), 100, None

    def __init__(self, *settings):
        self.logit, self.version = 0.0, 0

    def describe(self):
        return {"model": "fake"}

    def sampler(self):
        return self

    async def sample(self, prompt_ids, sampling, stop_ids):
        draw = Random(sampling.seed).random() if sampling.temperature else 0.5
        token = ord("y" if draw < self._probability(ord("y")) else "n")
        return Sample([token], [math.log(self._probability(token))], "end", self.version)

    async def close(self):
        pass

    async def update(self, sequences, loss, lr):
        """A demonstration has an advantage of 1, so one gradient serves both losses."""
        if not sequences:
            return Update()
        value, yes = await self.cross_entropy(sequences), self._probability(ord("y"))
        gradient = sum(s.advantage * ((s.ids[-1] == ord("y")) - yes) for s in sequences)
        self.logit += lr * gradient / len(sequences)
        self.version += 1
        return Update(loss=value)

    async def cross_entropy(self, sequences):
        return -sum(math.log(self._probability(s.ids[-1])) for s in sequences) / len(sequences)

    async def save(self, folder, step):
        folder.mkdir(exist_ok=True)
        (folder / "state.json").write_text(json.dumps([step, self.logit, self.version]))
        return 0.0

    async def load(self, folder):
        if not folder.exists():
            return 0
        step, self.logit, self.version = json.loads((folder / "state.json").read_text())
        return step

    async def export(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "weights.json").write_text(json.dumps([self.logit, self.version]))

    def _probability(self, token):
        return 1 / (1 + math.exp(-self.logit if token == ord("y") else self.logit))


def main(out):
    for name in ("rl", "sft"):
        import_module(f"pentagym.trainer.{name}").open_backend = FakeBackend
    tasks = [f"task {n}" for n in range(40)]
    env = pg.Environment(tasks, eval_tasks=["new"], reward=lambda r: float(r.reply == "y"))
    pg.evaluate(env, pg.ScriptedModel("y"), tasks=tasks, out=out / "teacher")
    pg.sft(out / "teacher", "fake", out=out / "sft", steps=5, lr=1.0)
    for steps in (2, 4):
        pg.train(env, "fake", out=out / "rl", steps=steps, tasks_per_step=4, samples=8, lr=1.0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    assert "torch" not in sys.modules
