"""How much faster is a CPU-bound reward on two Ray workers than in one process?

Run it on an idle machine with two cores or more. It exits with 1 if the target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial

import pentagym as pg
from pentagym.rollout.ray.cluster import local_ray

TARGET = 1.6
STEPS = 2_000_000


def busy(rollout: pg.Rollout, steps: int) -> float:
    """Pure Python, so that threads do not help."""
    total = 0
    for step in range(steps):
        total += step * step % 7
    return float(rollout.reply == "done")


def rate(rollouts: int, steps: int, ray: bool) -> float:
    env = pg.Environment(
        [{"prompt": f"Task {number}"} for number in range(rollouts)],
        reward=partial(busy, steps=steps),
    )
    with tempfile.TemporaryDirectory() as out:
        summary = pg.evaluate(env, pg.ScriptedModel("done"), out=out, concurrency=8, ray=ray)
    if (summary.rollouts, summary.mean_reward) != (rollouts, 1):
        sys.exit(f"The run went wrong: {summary}")
    return rollouts / summary.seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS, help="loop steps in each reward")
    args = parser.parse_args()

    def median_rate(ray: bool) -> float:
        return statistics.median(rate(args.rollouts, args.steps, ray) for _ in range(args.repeats))

    rates = {"no Ray": median_rate(False)}
    for label, cpus in (("1 worker", 1), ("2 workers", 2)):
        with local_ray(cpus):
            rates[label] = median_rate(True)

    print(f"{'':10}{'rollouts/s':>12}{'speed-up':>10}")
    for label, value in rates.items():
        print(f"{label:10}{value:12.1f}{value / rates['no Ray']:9.2f}x")
    gain = rates["2 workers"] / max(rates["no Ray"], rates["1 worker"])
    verdict = "met" if gain >= TARGET else "MISSED"
    print(f"Two workers against the faster of the others: {gain:.2f}x; target {TARGET}x {verdict}.")
    return int(gain < TARGET)


if __name__ == "__main__":
    sys.exit(main())
