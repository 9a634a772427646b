"""What is measured, and the targets. Each section takes the size of the main workload."""

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from bench.common import BenchError, run
from bench.rollouts import verifiers
from bench.rollouts.local import PENTAGYM, bare_loop, pentagym
from bench.rollouts.nemo_gym import nemo_gym
from bench.rollouts.trial import Contestant, Trial, attempt, clean_env
from bench.table import Row
from pentagym.system.peers import version_of

ROLLOUTS = 2000
REPEATS = 5

SHARE_OF_BARE_LOOP = 0.6
TIMES_FASTEST_PEER = 12
HELP_SECONDS = 0.3
FIRST_REQUEST_SECONDS = 1.0
SLOW_MODEL_SECONDS = 2.0
IN_FLIGHT_MB = 500
# "Flat", for ten times the rollouts. Holding on to the tasks or results would multiply it.
MEMORY_GROWTH = 1.25
FAULT_RATE = 0.1

_LEGACY = f"verifiers {version_of('verifiers-legacy')}"
PEERS: dict[str, Contestant] = {
    f"NeMo Gym {version_of('nemo-gym')}": nemo_gym,
    f"{_LEGACY} ToolEnv": verifiers.tool_env,
    f"{_LEGACY} ToolEnv, in process": verifiers.tool_env_in_process,
    f"verifiers {version_of('verifiers')}, in-process harness": verifiers.taskset,
}


def rate(rollouts: int) -> Iterator[Row]:
    bare, ours = _interleaved(rollouts)
    yield _rate_row("bare aiohttp loop", bare)
    yield _rate_row("Pentagym", ours)
    share = _median_rate(ours) / _median_rate(bare)
    target = f">= {SHARE_OF_BARE_LOOP}x"
    yield Row("Pentagym / bare loop", f"{share:.2f}x", target, share >= SHARE_OF_BARE_LOOP)


def peers(rollouts: int) -> Iterator[Row]:
    ours, rates = _median_rate(_interleaved(rollouts)[1]), []
    for name, peer in PEERS.items():
        try:
            rates.append(attempt(peer, rollouts).verified().rate)
        except (BenchError, OSError) as error:
            yield not_run(name, error)
        else:
            yield Row(name, f"{rates[-1]:,.1f} rollouts/s")
    name, target = "Pentagym / fastest peer", f">= {TIMES_FASTEST_PEER}x"
    if len(rates) < len(PEERS):
        yield Row(name, "unknown: not every peer ran", target, met=False)
    else:
        times = ours / max(rates)
        yield Row(name, f"{times:.1f}x", target, times >= TIMES_FASTEST_PEER)


def startup(rollouts: int) -> Iterator[Row]:
    ours = _interleaved(rollouts)[1]
    with tempfile.TemporaryDirectory() as home:
        env = clean_env(Path(home))
        helps = [run([PENTAGYM, "--help"], timeout=60, env=env).seconds for _ in range(REPEATS)]
    yield _seconds_row("pentagym --help", median(helps), HELP_SECONDS)
    waits = [trial.server.first - trial.command.started for trial in ours]
    yield _seconds_row("command to first request", median(waits), FIRST_REQUEST_SECONDS)


def in_flight(rollouts: int) -> Iterator[Row]:
    count = 5 * rollouts
    trial = attempt(pentagym, count, concurrency=count, latency=SLOW_MODEL_SECONDS).verified()
    peak, memory = trial.server.peak_in_flight, trial.command.peak_mb
    name = f"in flight at a {SLOW_MODEL_SECONDS:g} s model"
    yield Row(name, f"{peak:,}", f"{count:,}", peak >= count)
    yield Row("  peak memory", f"{memory:.0f} MB", f"< {IN_FLIGHT_MB} MB", memory < IN_FLIGHT_MB)


def memory(rollouts: int) -> Iterator[Row]:
    peaks = []
    for count in (10 * rollouts, 100 * rollouts):
        peaks.append(attempt(pentagym, count).verified().command.peak_mb)
        yield Row(f"peak memory, {count:,} rollouts", f"{peaks[-1]:.0f} MB")
    growth = peaks[1] / peaks[0]
    yield Row("  growth", f"{growth:.2f}x", f"<= {MEMORY_GROWTH}x", growth <= MEMORY_GROWTH)


def faults(rollouts: int) -> Iterator[Row]:
    trial = attempt(pentagym, rollouts, fault_rate=FAULT_RATE)
    name = f"fault rate {FAULT_RATE} ({trial.server.faults:,} faults)"
    measured = f"{trial.scored:,} scored, mean {trial.mean_reward:.4f}"
    yield Row(name, measured, f"all {rollouts:,}, mean 1", trial.perfect)


SECTIONS: dict[str, Callable[[int], Iterator[Row]]] = {
    "rate": rate,
    "peers": peers,
    "startup": startup,
    "in-flight": in_flight,
    "memory": memory,
    "faults": faults,
}


def not_run(name: str, error: Exception) -> Row:
    print(f"{name}: {error}", file=sys.stderr)
    return Row(name, "not run (reason above)", met=False)


@functools.cache
def _interleaved(rollouts: int) -> tuple[list[Trial], list[Trial]]:
    """Runs of the bare loop and Pentagym, by turns, so that a slow spell falls on both."""
    bare, ours = [], []
    for _ in range(REPEATS):
        bare.append(attempt(bare_loop, rollouts).verified())
        ours.append(attempt(pentagym, rollouts).verified())
    return bare, ours


def _median_rate(trials: list[Trial]) -> float:
    return median(trial.rate for trial in trials)


def _rate_row(name: str, trials: list[Trial]) -> Row:
    rates = [trial.rate for trial in trials]
    spread = f"{min(rates):,.0f}-{max(rates):,.0f}"
    return Row(f"{name} ({spread})", f"{median(rates):,.0f} rollouts/s")


def _seconds_row(name: str, seconds: float, limit: float) -> Row:
    return Row(name, f"{seconds:.2f} s", f"<= {limit:g} s", seconds <= limit)
