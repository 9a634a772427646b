"""Run a step's tests, out of the policy's reach.

MERGED: Read the verifier's reward files, and combine the steps' rewards as Harbor does.
"""

import json
import math
import posixpath
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from pentagym.bridges.harbor.config import Artifact
from pentagym.bridges.harbor.plans import Verification
from pentagym.bridges.harbor.sandboxes import Site, Sites, fate, last_words
from pentagym.core.errors import RewardCrash, RewardFailure, did_you_mean
from pentagym.core.rollout import Score
from pentagym.sandbox import Result
from pentagym.sandbox.inside.trees import FILE, PROGRAM
from pentagym.sandbox.launch import MB
from pentagym.sandbox.rooted import Entry

Rewards = dict[str, float]


@dataclass(frozen=True)
class Verdict:
    rewards: Rewards
    said: str = ""
    """The end of what the tests printed, or why they were not run."""
    final: bool = False
    """No later step is to run."""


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


def reaches(rewards: Rewards, least: Rewards) -> bool:
    return all(rewards.get(name, -math.inf) >= value for name, value in least.items())


def combine(verdicts: dict[str, Verdict], strategy: str, chosen: str | None) -> Score:
    """Over the steps that ran, by name. In a mean, a step that lacks a key has 0 for it."""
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
        f"step {name}" if name else "tests": v.said for name, v in verdicts.items() if v.said
    }
    return Score(whole.get(key, 0.0), parts, reasons)


_SCRIPT = b"test.sh"
_WORD = re.compile(r"[\w/+.-]+")
_COMMENT = re.compile(r"^\s*#(?!!).*", re.MULTILINE)
_SHELLS = ("/bin/bash", "/bin/sh")
_PUBLISHED = Artifact(source="/logs/artifacts")


@dataclass(frozen=True)
class Verifier:
    """For one step. It is made before the policy acts, to see what that changes."""

    sites: Sites
    site: Site
    plan: Verification
    tests: list[Entry]
    programs: dict[str, bytes]

    @classmethod
    async def watching(cls, sites: Sites, site: Site, plan: Verification) -> Self:
        tests = await site.entries(plan.tests, ignoring=True)
        guarded = plan.place is None and sites.options.guard_programs
        programs = await site.sandbox.identify(_named_programs(tests)) if guarded else {}
        return cls(sites, site, plan, tests, programs)

    async def verify(self) -> Verdict:
        for hook in self.plan.collect:  # as in Harbor, it is for the tests to miss its output
            await self.site.sandbox.run(hook.command, timeout=hook.timeout_sec)
        if self.plan.place is None:
            return await self._changed_program() or await self._run_tests(self.site)
        apart = await self.sites.make(self.plan.place, self.site.task, self.plan.network)
        try:
            await apart.start()
            await self._carry_artifacts(apart)
            return await self._run_tests(apart)
        finally:
            await apart.sandbox.close()

    async def _changed_program(self) -> Verdict | None:
        now = await self.site.sandbox.identify(self.programs)
        for name, digest in self.programs.items():
            if now.get(name) != digest:
                said = (
                    f"The policy changed the program {name}, which test.sh names, so the tests "
                    "were not run. If the task calls for that, pass --arg guard_programs=false."
                )
                return Verdict({}, said, final=True)
        return None

    async def _carry_artifacts(self, apart: Site) -> None:
        declared = self.plan.artifacts
        published = any(each.source.rstrip("/") == _PUBLISHED.source for each in declared)
        for artifact in declared if published else (_PUBLISHED, *declared):
            path = posixpath.join("/", artifact.source)
            try:
                if entries := await self.site.sandbox.read(path, artifact.exclude):
                    await apart.sandbox.write(path, entries, replace=True)
            except OSError as error:
                raise RewardCrash(f"Cannot copy the artifact {path}: {error.strerror}.") from None

    async def _run_tests(self, site: Site) -> Verdict:
        variables = self.sites.options.expand(self.plan.variables)
        try:
            result = await site.sandbox.run_sealed(
                "/tests/test.sh 2>&1",
                [*_runnable(site.own_tests), *self.tests],
                variables,
                self.plan.seconds,
            )
        except OSError as error:
            raise RewardCrash(f"Cannot copy the tests: {error.strerror}.") from None
        if result.limit:
            raise RewardCrash(f"The task's test.sh {fate(result)}")
        return Verdict(await _rewards(site, result), last_words(result))


async def _rewards(site: Site, result: Result) -> Rewards:
    for name in ("reward.json", "reward.txt"):
        try:
            return parse(name, await site.sandbox.sealed_output(name, MB))
        except FileNotFoundError:
            continue
        except OSError as error:
            raise RewardCrash(f"Cannot read /logs/verifier/{name}: {error.strerror}.") from None
    raise RewardCrash(
        f"The tests wrote no /logs/verifier/reward.txt or reward.json. test.sh {fate(result)}"
    )


def _runnable(entries: list[Entry]) -> list[Entry]:
    return [e._replace(kind=PROGRAM) if e[:2] == (FILE, _SCRIPT) else e for e in entries]


def _named_programs(tests: list[Entry]) -> list[str]:
    """Words that may be programs. Paths count only in system folders: the rest may be the work."""
    script = {entry.path: entry.content for entry in tests}.get(_SCRIPT, b"")
    words = _WORD.findall(_COMMENT.sub("", script.decode(errors="replace")))
    names = (w for w in words if "/" not in w or w.startswith(("/bin/", "/usr/bin/")))
    return list(dict.fromkeys([*_SHELLS, *names]))
