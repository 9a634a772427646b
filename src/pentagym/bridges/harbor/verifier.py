"""Run a step's tests out of the policy's reach, and combine the steps' rewards as Harbor does."""

import json
import math
import posixpath
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from pentagym.bridges.harbor.sandboxes import SandboxFactory, TaskSandbox, how_it_ended, output_tail
from pentagym.bridges.harbor.tasks.config import Artifact
from pentagym.bridges.harbor.tasks.plans import Verification
from pentagym.core.errors import RewardCrash, RewardFailure, did_you_mean
from pentagym.core.rollout import Score
from pentagym.sandbox import Result
from pentagym.sandbox.inside.trees import FILE, PROGRAM
from pentagym.sandbox.launch import MB
from pentagym.sandbox.rooted import Entry

_SCRIPT = b"test.sh"
_WORD = re.compile(r"[\w/+.-]+")
_COMMENT = re.compile(r"^\s*#(?!!).*", re.MULTILINE)
_SHELLS = ("/bin/bash", "/bin/sh")
_PUBLISHED = Artifact(source="/logs/artifacts")

Rewards = dict[str, float]


@dataclass(frozen=True)
class Verdict:
    rewards: Rewards
    output: str = ""
    """The end of what the tests printed, or why they were not run."""
    final: bool = False
    """Whether to skip the later steps."""


@dataclass(frozen=True)
class Verifier:
    """Tests one step. It is made before the step, to detect programs that the policy changes."""

    factory: SandboxFactory
    box: TaskSandbox
    plan: Verification
    tests: list[Entry]
    programs: dict[str, bytes]

    @classmethod
    async def before_step(
        cls, factory: SandboxFactory, box: TaskSandbox, plan: Verification
    ) -> Self:
        tests = await box.entries(plan.tests, ignoring=True)
        guarded = plan.spec is None and factory.options.guard_programs
        programs = await box.sandbox.identify(_named_programs(tests)) if guarded else {}
        return cls(factory, box, plan, tests, programs)

    async def verify(self) -> Verdict:
        for hook in self.plan.collect:  # as in Harbor, a hook that fails is ignored
            await self.box.sandbox.run(hook.command, timeout=hook.timeout_sec)
        if self.plan.spec is None:
            return await self._changed_program() or await self._run_tests(self.box)
        separate = await self.factory.make(self.plan.spec, self.box.task, self.plan.network)
        try:
            await separate.start()
            await self._copy_artifacts(separate)
            return await self._run_tests(separate)
        finally:
            await separate.sandbox.close()

    async def _changed_program(self) -> Verdict | None:
        now = await self.box.sandbox.identify(self.programs)
        for name, digest in self.programs.items():
            if now.get(name) != digest:
                output = (
                    f"The policy changed the program {name}, which test.sh names, so the tests "
                    "were not run. If the task calls for that, pass --arg guard_programs=false."
                )
                return Verdict({}, output, final=True)
        return None

    async def _copy_artifacts(self, separate: TaskSandbox) -> None:
        declared = self.plan.artifacts
        published = any(each.source.rstrip("/") == _PUBLISHED.source for each in declared)
        for artifact in declared if published else (_PUBLISHED, *declared):
            path = posixpath.join("/", artifact.source)
            try:
                if entries := await self.box.sandbox.read(path, artifact.exclude):
                    await separate.sandbox.write(path, entries, replace=True)
            except OSError as error:
                raise RewardCrash(f"Cannot copy the artifact {path}: {error.strerror}.") from None

    async def _run_tests(self, box: TaskSandbox) -> Verdict:
        variables = self.factory.options.expand(self.plan.variables)
        try:
            result = await box.sandbox.run_sealed(
                "/tests/test.sh 2>&1",
                [*_runnable(box.own_tests), *self.tests],
                variables,
                self.plan.seconds,
            )
        except OSError as error:
            raise RewardCrash(f"Cannot copy the tests: {error.strerror}.") from None
        if result.limit:
            raise RewardCrash(f"The task's test.sh {how_it_ended(result)}")
        return Verdict(await _read_rewards(box, result), output_tail(result))


def parse(name: str, content: bytes) -> Rewards:
    try:
        text = content.decode("utf-8-sig")
        found = json.loads(text) if name.endswith(".json") else {"reward": float(text)}
        if isinstance(found, dict) and found and all(map(math.isfinite, found.values())):
            return {key: float(value) for key, value in found.items()}
    except (ValueError, TypeError, OverflowError, RecursionError):
        pass
    wanted = "names with finite numbers" if name.endswith(".json") else "a finite number"
    raise RewardCrash(f"/logs/verifier/{name} holds {content[:80]!r}, not {wanted}.")


def reaches(rewards: Rewards, minimum: Rewards) -> bool:
    return all(rewards.get(name, -math.inf) >= value for name, value in minimum.items())


def combine(verdicts: dict[str, Verdict], strategy: str, chosen: str | None) -> Score:
    """Combine the verdicts of the steps that ran. In a mean, a missing key counts as 0."""
    counted = [verdict.rewards for verdict in verdicts.values()]
    counted = counted[-1:] if strategy == "final" else counted
    keys = dict.fromkeys(key for rewards in counted for key in rewards)
    whole = {key: fmean(rewards.get(key, 0) for rewards in counted) for key in keys}
    key = chosen or (next(iter(whole)) if len(whole) == 1 else "reward")
    if whole and key not in whole:
        raise RewardFailure(
            f"The tests gave no reward named {key!r}, only {', '.join(whole):.200}. Choose one "
            f"with --arg reward=NAME. {did_you_mean(key, whole):.200}".rstrip()
        )
    parts = {name: value for name, value in whole.items() if name != key}
    parts |= {f"step {name}": v.rewards.get(key, 0.0) for name, v in verdicts.items() if name}
    reasons = {
        f"step {name}" if name else "tests": v.output for name, v in verdicts.items() if v.output
    }
    return Score(whole.get(key, 0.0), parts, reasons)


async def _read_rewards(box: TaskSandbox, result: Result) -> Rewards:
    for name in ("reward.json", "reward.txt"):
        try:
            return parse(name, await box.sandbox.sealed_output(name, MB))
        except FileNotFoundError:
            continue
        except OSError as error:
            raise RewardCrash(f"Cannot read /logs/verifier/{name}: {error.strerror}.") from None
    raise RewardCrash(
        "The tests wrote no /logs/verifier/reward.txt or reward.json. "
        f"test.sh {how_it_ended(result)}"
    )


def _runnable(entries: list[Entry]) -> list[Entry]:
    return [e._replace(kind=PROGRAM) if e[:2] == (FILE, _SCRIPT) else e for e in entries]


def _named_programs(tests: list[Entry]) -> list[str]:
    """Words that may be programs. Paths count only in system folders: the rest may be the work."""
    script = {entry.path: entry.content for entry in tests}.get(_SCRIPT, b"")
    words = _WORD.findall(_COMMENT.sub("", script.decode(errors="replace")))
    names = (w for w in words if "/" not in w or w.startswith(("/bin/", "/usr/bin/")))
    return list(dict.fromkeys([*_SHELLS, *names]))
