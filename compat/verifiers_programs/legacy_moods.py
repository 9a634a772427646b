"""A legacy environment of two turns, in which the policy's first word picks what goes wrong."""

import os

import verifiers as vf
from datasets import Dataset


class Moods(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        if messages[-1]["content"] == "outage":
            raise vf.InfraError("the sandbox is gone")
        if messages[-1]["content"] == "crash":
            os._exit(7)
        return [{"role": "user", "content": "Again."}]


def length(completion):
    if completion[0]["content"] == "raise":
        raise KeyError("no such answer")
    return float("nan") if completion[0]["content"] == "nan" else len(completion[0]["content"])


def code_points(completion):
    return sum(map(ord, completion[-1]["content"])) % 97 / 97


def broken_metric(completion):
    raise ValueError("it has no weight, so it changes no reward")


def longest(completions) -> list[float]:
    lengths = [len(completion[0]["content"]) for completion in completions]
    return [float(n == max(lengths)) for n in lengths]


def load_environment(words: list, reward: str = "length"):
    rubric = vf.Rubric(funcs=[globals()[reward], broken_metric], weights=[1.0, 0.0])
    rows = Dataset.from_list([{"question": f"Say {word}"} for word in words])
    return Moods(dataset=rows, rubric=rubric, max_turns=2)
