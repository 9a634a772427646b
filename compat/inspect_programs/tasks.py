"""Small Inspect tasks, each with traits of real ones."""

import asyncio
import random
from pathlib import Path

import httpx
from inspect_ai import Epochs, Task, task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import (
    ChatMessageUser,
    ContentImage,
    ContentText,
    GenerateConfig,
    get_model,
)
from inspect_ai.scorer import (
    Score,
    accuracy,
    choice,
    includes,
    mean,
    metric,
    model_graded_qa,
    score,
    scorer,
    stderr,
    value_to_float,
)
from inspect_ai.solver import generate, multiple_choice, solver, use_tools
from inspect_ai.tool import bash, tool
from inspect_ai.util import time_limit


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: One.
            b: The other.
        """
        return a + b

    return execute


@metric
def worst():
    return lambda scores: min(each.as_float() for each in scores)


@scorer(metrics={"*": [stderr(), mean()], "short": [worst()]})
def style():
    async def judge(state, target):
        text = state.output.completion
        return Score(value={"short": len(text) < 3, "kind": "P" if text.isdigit() else "N"})

    return judge


@scorer(metrics=[accuracy(value_to_float(correct=2, partial=1))])
def stars():
    async def judge(state, target):
        return Score(value=2 if target.text in state.output.completion else 1)

    return judge


@task
def sums(size=4):
    samples = [Sample(f"What is {n} + 7?", target=str(n + 7)) for n in range(size)]
    scorers = [stars(), includes(), style()]
    return Task(samples, solver=[use_tools(add()), generate()], scorer=scorers, message_limit=6)


@solver
def moody():
    async def solve(state, generate):
        mood = state.input_text
        if mood == "repeat":
            replies = [await get_model().generate("Pick one.", cache=True) for _ in range(3)]
            state.output.completion = " ".join(reply.completion for reply in replies)
            return state
        state = await generate(state)
        if mood == "solver raises":
            raise ValueError(f"cannot use {state.output.completion}")
        if mood == "service is down":
            raise httpx.ConnectError("no answer")
        if mood in ("service is busy", "bad request"):
            status = 503 if "busy" in mood else 400
            httpx.Response(status, request=httpx.Request("GET", "http://x")).raise_for_status()
        if mood == "quotes an outage":
            raise ValueError("it wrote:\nConnectionError: gone")
        if mood == "hangs":
            await asyncio.sleep(3600)
        if mood == "out of time":
            with time_limit(0.01):
                await asyncio.sleep(3600)
        if mood == "asks for a score":
            await score(state)
        if mood == "has a user":
            await get_model(role="user").generate("Say hello.")
        return state

    return solve


@scorer(metrics=[accuracy()])
def moody_scorer():
    async def judge(state, target):
        mood = state.input_text
        if mood == "scorer raises":
            raise ValueError("no such answer")
        if mood == "unscored":
            return Score.unscored(reason="invalid_response_format")
        if mood in ("asks for a score", "judge is down", "named judge"):
            try:
                name = "openai/gpt-4o" if mood == "named judge" else None
                return Score(value=(await get_model(name).generate(f"Grade: {mood}")).completion)
            except Exception:
                return Score(value="I")
        if mood in ("graded", "judge mumbles"):
            return await model_graded_qa()(state, target)
        return Score(value=len(set(state.output.completion.split())))

    return judge


@task
def moods(names="plain"):
    names = [names] if isinstance(names, str) else names
    samples = [Sample(name, target="x", id=name) for name in names]
    return Task(samples, solver=moody(), scorer=moody_scorer())


@task
def shuffled():
    samples = [Sample(f"Pick {n}.", list(map(str, range(8))), "ABCDEFGH"[n]) for n in range(8)]
    dataset = MemoryDataset(samples)
    dataset.shuffle()
    dataset.shuffle_choices()
    for sample in dataset:
        sample.metadata = {"drawn": random.Random().random()}
    return Task(dataset, solver=multiple_choice(), scorer=choice())


@task
def pictured(file):
    content = [ContentText(text="Which colour?"), ContentImage(image=str(Path(file)))]
    return Task([Sample([ChatMessageUser(content=content)], target="red")], scorer=includes())


@task
def shell(sandbox_type="local"):
    sample = Sample("Read it.", target="17", files={"note": "data:text/plain;base64,MTc="})
    solvers = [use_tools(bash()), generate()]
    return Task([sample], solver=solvers, scorer=includes(), sandbox=sandbox_type)


@task
def odd(trait):
    traits = {
        "metric": {"metrics": [worst()]},
        "reducer": {"epochs": Epochs(5, "pass_at_2")},
        "logprobs": {"config": GenerateConfig(logprobs=True)},
        "panel": {"scorer": model_graded_qa(model=["openai/gpt-4o", "google/gemini"])},
        "dict": {"scorer": style(), "metrics": [accuracy()]},
    }
    return Task([Sample("Hello.", target="x")], **{"scorer": includes()} | traits[trait])


@task
def timed():
    samples = [Sample(name, target="done", id=name) for name in ("queues", "dawdles")]
    limits = {"time_limit": 4, "working_limit": 4}
    return Task(samples, solver=[generate(), dawdle()], scorer=includes(), **limits)


@solver
def dawdle():
    async def solve(state, generate):
        await asyncio.sleep(3600 if state.input_text == "dawdles" else 1.1)  # past a check
        return state

    return solve


@scorer(metrics=[mean()])
def by_epoch():
    async def judge(state, target):
        return Score(value=state.epoch)

    return judge


@task
def two_turns():
    @solver
    def again():
        async def solve(state, generate):
            state.messages.append(ChatMessageUser(content="Are you sure?"))
            return await generate(state)

        return solve

    samples = [Sample("What is 2 + 3?", target="5"), Sample("What is 9 + 8?", target="17")]
    scorers = [by_epoch(), model_graded_qa()]
    config = GenerateConfig(temperature=0)
    return Task(samples, solver=[generate(), again()], scorer=scorers, config=config)
