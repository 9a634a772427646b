"""Runs in the peer's Python: score replies through Pentagym and directly, and save both."""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import reasoning_gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import extract_answer

import pentagym as pg
from pentagym.bridges import reasoning_gym as bridge
from pentagym.bridges import reasoning_gym_process

SIZE, SEED = 4, 7


def replies(right: str, other: str) -> dict[str, str]:
    inner = extract_answer(right) or "1"
    return {
        "right": f"First <answer>draft</answer>, but on reflection:\n{right}",
        "another task's": other,
        "nonsense": "<answer>zzz qqq</answer>",
        "number": "<answer>1</answer>",
        "padded": f"<answer>{inner} or maybe not</answer>",
        "empty": "<answer></answer>",
        "no tags": inner,
    }


def ours(env, tasks, texts: list[list[str]]) -> list[list[float | None]]:
    """Rewards by task, then by reply, from a real run. None is a failure."""
    copies = [
        pg.Task(task.prompt, task.answer, f"{i}/{j}", {**task.data, "reply": text})
        for i, task in enumerate(tasks)
        for j, text in enumerate(texts[i])
    ]

    waiting = iter(copies)  # one at a time, so the script can follow the order
    model = pg.ScriptedModel(lambda messages: next(waiting).data["reply"])
    with tempfile.TemporaryDirectory() as out:
        limits = pg.Limits(max_failures=1)
        pg.evaluate(env, model, tasks=copies, out=out, concurrency=1, limits=limits)
        rewards = {rollout.task.id: rollout.reward for rollout in pg.read_rollouts(out)}
    return [[rewards[f"{i}/{j}"] for j in range(len(texts[i]))] for i in range(len(tasks))]


def theirs(dataset, entry, reply: str) -> float | None:
    try:
        return float(dataset.score_answer(extract_answer(reply), entry))
    except Exception:
        return None  # it raised


def load(name: str):
    """codeio makes tasks only with the flag. Answers are still scored without it."""
    os.environ["PENTAGYM_UNSAFE_HOST"] = "1" if name == "codeio" else "0"
    env = pg.load_environment(f"reasoning-gym:{name}", size=str(SIZE), seed=str(SEED))
    os.environ["PENTAGYM_UNSAFE_HOST"] = "0"
    return env


def runs_code(env, task, flag: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        mark = Path(folder, "ran")
        os.environ["PENTAGYM_UNSAFE_HOST"] = flag
        ours(env, [task], [[f"<answer>__import__('os').mkdir('{mark}')</answer>"]])
        os.environ["PENTAGYM_UNSAFE_HOST"] = "0"
        return mark.exists()


def probe(name: str) -> dict:
    env = load(name)
    tasks = [*env.tasks, *env.eval_tasks]
    dataset = reasoning_gym.create_dataset(name, size=SIZE, seed=SEED)
    rights = [env.reference(task, []) if env.reference else "<answer>[]</answer>" for task in tasks]
    cases = [replies(right, rights[i - 1]) for i, right in enumerate(rights)]
    rewards = ours(env, tasks, [list(case.values()) for case in cases])
    rows, same_questions = [], True
    for task, case, row in zip(tasks, cases, rewards, strict=True):
        random.seed(SEED + int(task.id))
        entry = dataset[int(task.id)]
        same_questions &= entry["question"] == task.prompt
        for (kind, text), reward in zip(case.items(), row, strict=True):
            rows.append({"kind": kind, "ours": reward, "theirs": theirs(dataset, entry, text)})
    return {
        "rows": rows,
        "same_questions": same_questions,
        "has_reference": env.reference is not None,
        "runs_code": runs_code(env, tasks[0], "0"),
        "runs_code_if_allowed": runs_code(env, tasks[0], "1"),
    }


def main(out: str) -> None:
    # A new process for each generator would spend minutes on imports. Other tests cover it.
    bridge._task_lines = reasoning_gym_process.task_lines
    results = {}
    for name in sorted(DATASETS):
        try:
            results[name] = probe(name)
        except pg.InputError as error:
            results[name] = {"refused": str(error)}
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
