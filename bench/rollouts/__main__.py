"""Measure rollout collection on the add3 workload. Exits 1 unless every target is met."""

import argparse
import os
from collections.abc import Iterator

from bench.common import BenchError, launch
from bench.rollouts.sections import ROLLOUTS, SECTIONS, not_run
from bench.rollouts.trial import CONCURRENCY
from bench.table import Row, report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.rollouts", description=__doc__)
    names = ", ".join(SECTIONS)
    parser.add_argument("sections", nargs="*", help=f"any of {names} (default: all)")
    parser.add_argument(
        "--rollouts",
        type=int,
        default=ROLLOUTS,
        metavar="N",
        help="for smoke runs; in-flight runs 5N, memory 10N and 100N (default: %(default)s)",
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}; choose from {names}")
    if args.rollouts < 1:
        parser.error("--rollouts must be at least 1")
    return args


def measure(sections: list[str], rollouts: int) -> Iterator[Row]:
    for name in sections:
        try:
            yield from SECTIONS[name](rollouts)
        except (BenchError, OSError) as error:
            yield not_run(name, error)


def main() -> int:
    args = parse_arguments()
    title = f"add3: {args.rollouts:,} rollouts, concurrency {CONCURRENCY}, {os.cpu_count()} cores"
    if args.rollouts != ROLLOUTS:
        title += f"\nThe targets are meant for {ROLLOUTS:,} rollouts."
    return report(title, measure(args.sections or list(SECTIONS), args.rollouts))


if __name__ == "__main__":
    launch(main)
