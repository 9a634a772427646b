"""What the hand-over keeps: on Banking77, after a shift, at the support desk, in simulation."""

import argparse
import asyncio
import csv
import json
import runpy
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import pentagym as pg
from bench.common import PEERS, ROOT, launch, public_data, run, venv_with
from bench.table import Row, report
from bench.training.workload import MODEL
from pentagym.distill.handover.thresholds import Call, certified_threshold
from pentagym.gateway.server import Gateway

TRACER = "tracer-llm==0.3.3"
LOGGED_INTENTS = 20


def banking77(side: str) -> list[dict[str, str]]:
    with public_data(f"banking77/{side}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def chats(rows: Iterable[dict[str, str]], listed: Sequence[str] = ()) -> list[list[dict[str, str]]]:
    """As a classifier's logs: the prompt lists the intents, by default all 77. The reply is one."""
    intents = ", ".join(sorted(listed or {row["category"] for row in banking77("train")}))
    system = f"Classify the customer's message. Answer with one of these intents: {intents}."
    roles = "system", "user", "assistant"
    texts = ((system, row["text"], row["category"]) for row in rows)
    return [[{"role": r, "content": t} for r, t in zip(roles, each, strict=True)] for each in texts]


def write_lines(path: Path, rows: Iterable[object]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def write_logs(path: Path, rows: Iterable[dict[str, str]]) -> Path:
    return write_lines(path, ({"messages": chat} for chat in chats(rows)))


def distill(logs: Path, out: Path, *flags: str | Path) -> tuple[dict[str, Any], float]:
    command = [sys.executable, "-m", "pentagym", "distill", logs, "--model", MODEL, "--json"]
    done = run([*command, "--out", out, *flags], timeout=7200)
    return json.loads(done.stdout), done.seconds / 60


def kept(found: dict[str, Any]) -> str:
    return f"{found['share']:.1%} at {found['agreement']:.1%}" if found["share"] else "none"


def classifier(folder: Path, seeds: list[int]) -> Iterator[Row]:
    train, test = (write_logs(folder / f"{s}.jsonl", banking77(s)) for s in ("train", "test"))
    for seed in seeds:
        result, minutes = distill(train, folder / f"seed-{seed}", "--test", test, f"--seed={seed}")
        found = result["handover"]
        met = found["share"] >= 0.6 and found["agreement"] >= 0.95
        yield Row(f"Banking77, seed {seed}: kept", kept(found), "60% at 95%", met)
        yield Row("  right on all calls", f"{result['reward_after']:.1%}")
        yield Row("  time", f"{minutes:.1f} min", "60 min", minutes <= 60)


def tracer(folder: Path, seeds: list[int]) -> Iterator[Row]:
    for side in ("train", "test"):
        rows = ({"input": row["text"], "teacher": row["category"]} for row in banking77(side))
        write_lines(folder / f"{side}.jsonl", rows)
    script, venv = Path(__file__).with_name("with_tracer.py"), venv_with(PEERS / "tracer", [TRACER])
    embedding = run([sys.executable, script, "embed", folder], timeout=1800)
    routing = run([venv / "bin/python", script, "route", folder], timeout=3600)
    yield Row("TRACER on MiniLM: kept", kept(json.loads(routing.stdout.splitlines()[-1])))
    yield Row("  time", f"{(embedding.seconds + routing.seconds) / 60:.1f} min")


def shift(folder: Path, seeds: list[int]) -> Iterator[Row]:
    """The logs hold some intents, drawn at random. Then only the others arrive."""
    rows = banking77("train")
    logged = set(Random(0).sample(sorted({row["category"] for row in rows}), LOGGED_INTENTS))
    logs = write_logs(folder / "logs.jsonl", (row for row in rows if row["category"] in logged))
    result, _ = distill(logs, folder / "run")
    yield Row(f"{LOGGED_INTENTS} logged intents: kept", kept(result["handover"]))
    new = Random(0).sample([row for row in banking77("test") if row["category"] not in logged], 500)
    env = pg.Environment([pg.Task(chat[:2]) for chat in chats(new)], reward=was_deferred)
    router = pg.Router(folder / "run", pg.ScriptedModel(lambda _: "deferred"))
    share = pg.evaluate(env, router, out=folder / "shifted").mean_reward or 0.0
    yield Row("  other intents: deferred", f"{share:.1%} of 500", "over half", share > 0.5)


def was_deferred(rollout: pg.Rollout) -> float:
    return float(not rollout.turns[0].distilled)


def desk(folder: Path, seeds: list[int]) -> Iterator[Row]:
    """The logs are of the training tasks. Success is the environment's, on its held-out tasks."""
    example = runpy.run_path(str(ROOT / "examples/support_desk_logs.py"))
    env, agent = example["desk"], pg.ScriptedModel(example["careless"])
    logs = write_lines(folder / "logs.jsonl", example["log_rows"](list(env.tasks), reviewed=False))
    result, _ = distill(logs, folder / "run", "--max-minutes=15", "--single-turns")
    yield Row("Support desk: kept", kept(result["handover"]))
    alone = pg.evaluate(env, agent, out=folder / "alone").mean_reward or 0.0
    router = pg.Router(folder / "run", agent)
    routed = asyncio.run(success_through_a_gateway(env, router, folder / "routed"))
    yield Row("  task success, the agent alone", f"{alone:.1%}")
    yield Row("  with the hand-over", f"{routed:.1%}", "no lower", routed >= alone)
    yield Row("  served", router.summary().splitlines()[0])


async def success_through_a_gateway(env: pg.Environment, router: pg.Router, out: Path) -> float:
    gateway = Gateway()
    await gateway.start()
    try:
        served = pg.Endpoint("router", f"{gateway.url}/v1", api_key=gateway.register(router))
        summary = await asyncio.to_thread(pg.evaluate, env, served, out=out, concurrency=16)
    finally:
        await gateway.close()
        await router.close()
    return summary.mean_reward or 0.0


def guarantee(folder: Path, seeds: list[int]) -> Iterator[Row]:
    """Confidence has ten levels, and only the top two or the top five are within the margin."""
    trials, random = 1000, Random(0)
    for name, lengths in ("single turns", [1]), ("1 to 4 turns", [1, 2, 3, 4]), ("skewed", _SKEWED):
        for sound in (2, 5):
            found = [_calibrate(random, lengths, sound) for _ in range(trials)]
            failed = sum(level is not None and level < 10 - sound for level in found) / trials
            certified = sum(level is not None for level in found) / trials
            measured = f"{failed:.1%} ({certified:.0%} certify)"
            yield Row(f"Guarantee fails: {name}, {sound}", measured, "5%", failed <= 0.05)


_SKEWED = [1] * 16 + [4] * 3 + [20]


def _calibrate(random: Random, lengths: list[int], sound: int) -> float | None:
    """The hardest case: every looser threshold than the sound ones has 5.01% of errors.

    A conversation's turns share one draw, so they fail together.
    """
    errors = [0.0501] * (9 - sound) + [0.0501 * (sound + 1) - 0.005 * sound] + [0.005] * sound
    calls = []
    for conversation in range(500):
        luck, levels = random.random(), random.choices(range(10), k=random.choice(lengths))
        calls += [Call(str(conversation), level, luck > errors[level]) for level in levels]
    return certified_threshold(calls, 0.05)


PARTS = {part.__name__: part for part in (guarantee, tracer, classifier, shift, desk)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.handover", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--out", type=Path, default=ROOT / "runs/bench-handover", help="resumed")
    args = parser.parse_args()
    rows = (row for name in args.parts for row in PARTS[name](args.out / name, args.seeds))
    return report("The hand-over", rows)


if __name__ == "__main__":
    launch(main)
