"""Run a step's tests out of the policy's reach, and combine the steps' rewards as Harbor does."""

import json
import math
import posixpath
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from pentagym.bridges.harbor import tls
from pentagym.bridges.harbor.network import PRIVATE_NAME, Proxy, printed_failure
from pentagym.bridges.harbor.sandboxes import TaskSandbox, how_it_ended, output_tail
from pentagym.bridges.harbor.services import Services
from pentagym.bridges.harbor.tasks.config import Artifact
from pentagym.bridges.harbor.tasks.plans import Step, Verification
from pentagym.bridges.harbor.tasks.scripts import SCRIPT, TestScripts
from pentagym.core.errors import RewardCrash, RewardFailure, did_you_mean
from pentagym.core.rollout import Score
from pentagym.sandbox import Result
from pentagym.sandbox.inside.rooted import SETTINGS
from pentagym.sandbox.inside.trees import FILE, PROGRAM
from pentagym.sandbox.launch import MB
from pentagym.sandbox.rooted import Entry
from pentagym.system import process, threads

_SHOWN_PATHS = 5
_HOSTS_BYTES = 2**15
_UNGUARDED = "If the task calls for that, pass --arg guard_programs=false."
_IGNORES_PROXY = "the network, with a program that ignores HTTPS_PROXY. Pass --arg network=all"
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

    services: Services
    box: TaskSandbox
    step: Step
    tests: list[Entry]
    scripts: TestScripts
    programs: dict[str, bytes]

    @classmethod
    async def before_step(cls, services: Services, box: TaskSandbox, step: Step) -> Self:
        tests = await box.entries(step.verification.tests, ignoring=True)
        scripts, guarding = TestScripts.of(tests), services.factory.options.guard_programs
        if guarding and step is services.plan.steps[0]:
            await box.sandbox.trust()
        guarded = guarding and step.verification.spec is None
        programs = await box.sandbox.identify(scripts.programs()) if guarded else {}
        return cls(services, box, step, tests, scripts, programs)

    @property
    def plan(self) -> Verification:
        return self.step.verification

    async def verify(self) -> Verdict:
        for hook in self.plan.collect:  # as in Harbor, a hook that fails is ignored
            await self.box.sandbox.run(hook.command, timeout=hook.timeout_sec)
        factory = self.services.factory
        if self.plan.spec is None and factory.options.guard_programs:
            return await self._changed_program() or await self._run_guarded()
        if self.plan.spec is None:
            return await self._run_tests(self.box)
        separate = await factory.make(self.plan.spec, self.box.task, self.plan.network)
        try:
            await separate.fill({})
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
                    f"were not run. {_UNGUARDED}"
                )
                return Verdict({}, output, final=True)
        return None

    async def _run_guarded(self) -> Verdict:
        sandbox, steps = self.box.sandbox, self.services.plan.steps
        guard = self.scripts.guard(
            self._instructions(),
            online=sandbox.shares_network,
            continues=self.step is not steps[-1],
        )
        try:
            hidden = await sandbox.guard(guard)
            verdict = await self._run_tests(self.box)
            planted = await sandbox.planted_since(self.scripts.file_names())
        except OSError as error:
            raise RewardCrash(f"Cannot copy the policy's files: {error.strerror}.") from None
        if planted:
            output = f"The policy planted {_listed(planted)} while the tests ran. {_UNGUARDED}"
            return Verdict({}, output, final=True)
        if hidden and not _is_full(verdict.rewards):
            note = f"The tests did not get the policy's {_listed(hidden)}. {_UNGUARDED}"
            return replace(verdict, output=f"{verdict.output}\n{note}".strip())
        return verdict

    def _instructions(self) -> str:
        steps = self.services.plan.steps
        return "\n".join(step.instruction for step in steps[: steps.index(self.step) + 1])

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
        """Tests that lacked the network are an outage, unless they passed all the same."""
        result, lacked = await self._run_online(box)
        try:
            if result.limit:
                raise RewardCrash(f"The task's test.sh {how_it_ended(result)}")
            rewards = await _read_rewards(box, result)
        except RewardCrash:
            if lacked is None:
                raise
            rewards = {}
        if lacked and not _is_full(rewards):
            raise RewardFailure(
                f"The tests could not reach {lacked}. test.sh {how_it_ended(result)}"
            )
        return Verdict(rewards, output_tail(result))

    async def _run_online(self, box: TaskSandbox) -> tuple[Result, str | None]:
        """With the network that the task declares. Also says what the tests could not reach."""
        if self.plan.hosts == []:
            return await self._run_script(box, {}, []), None
        sandbox, factory = box.sandbox, self.services.factory
        closed = None if factory.options.verifier_network else "verifier_network is false"
        try:
            files, trusting = await self._trust(box)
        except (OSError, process.ProgramFailed) as error:
            files, trusting, closed = [], {}, closed or f"the proxy needs openssl ({error})"
        unread = factory.unread.setdefault(box.task, set())
        unread |= (noted := await threads.call(tls.refused_hosts, box.task))
        proxy = Proxy(self.plan.hosts, closed, unread)
        before = await sandbox.traffic()
        async with proxy.serving(sandbox, await self._local_names(box)):
            result = await self._run_script(box, proxy.variables | trusting, files)
            ended = time.monotonic()
        lacked = proxy.failure(result.stdout)
        if refused := unread - noted:
            await threads.call(tls.note_refused, box.task, refused)
        if result.limit == "time":
            lacked = lacked or proxy.interrupted(ended)
        if not lacked and not (after := await sandbox.traffic()).sealed_stayed_in:
            if sandbox.shares_network:
                lacked = printed_failure(result.stdout)
            elif after.unrouted > before.unrouted:
                lacked = _IGNORES_PROXY
        return result, lacked

    async def _trust(self, box: TaskSandbox) -> tuple[list[Entry], dict[str, str]]:
        """Files and variables with which the tests trust the proxy, and all that they did."""
        own = filter(None, map(box.sandbox.variable, tls.BUNDLE_VARIABLES))
        bundles = await _contents(box, {*tls.SYSTEM_BUNDLES, *own})
        variables = dict(tls.VARIABLES)
        for name, (pattern, paths) in tls.OWN_SETTINGS.items():
            settings = b"\n".join(await _contents(box, paths)).decode(errors="replace")
            if re.search(pattern, f"{self.scripts.code}\n{settings}"):
                del variables[name]
        return await threads.call(tls.trust_files, bundles), variables

    async def _local_names(self, box: TaskSandbox) -> list[str]:
        """The names in /etc/hosts, but for any with which the policy would redirect a download."""
        try:
            table = b"".join(entry.content for entry in await box.sandbox.read("/etc/hosts"))
        except OSError:
            table = b""
        names = re.findall(r"[ \t]([\w.-]+)", table[:_HOSTS_BYTES].decode(errors="replace"))
        known = self._instructions() + self.scripts.code.replace(self.scripts.script, "")
        local = (name for name in names if name in known or PRIVATE_NAME.fullmatch(name))
        return sorted({*self.services.hosts, *local})

    async def _run_script(
        self, box: TaskSandbox, variables: dict[str, str], files: list[Entry]
    ) -> Result:
        tests = [*_runnable(box.own_tests), *self.tests]
        variables = variables | self.services.factory.options.expand(self.plan.variables)
        try:
            return await box.sandbox.run_sealed(
                "/tests/test.sh 2>&1",
                {"/tests": tests, SETTINGS: files},
                variables,
                self.plan.seconds,
            )
        except OSError as error:
            raise RewardCrash(f"Cannot copy the tests: {error.strerror}.") from None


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


async def _contents(box: TaskSandbox, paths: Iterable[str]) -> list[bytes]:
    """Of those that can be read. A path may start at `~` or in the work folder."""
    home, found = box.sandbox.variable("HOME") or "/root", []
    for path in paths:
        start = home if path.startswith("~/") else box.sandbox.workdir
        whole = posixpath.join(start, path.removeprefix("~/"))
        with suppress(OSError):
            found += [entry.content for entry in await box.sandbox.read(whole)]
    return found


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


def _is_full(rewards: Rewards) -> bool:
    return set(rewards.values()) == {1}


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - _SHOWN_PATHS} more" if paths[_SHOWN_PATHS:] else ""
    return ", ".join(f"{path:.100}" for path in paths[:_SHOWN_PATHS]) + more


def _runnable(entries: list[Entry]) -> list[Entry]:
    return [e._replace(kind=PROGRAM) if e[:2] == (FILE, SCRIPT) else e for e in entries]
