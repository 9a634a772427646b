"""One attempt at a Harbor task: each step's work, and then its tests."""

import copy
import math
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from pentagym.bridges.harbor.agents import Terminal, Work, hire
from pentagym.bridges.harbor.plans import Plan, Step
from pentagym.bridges.harbor.sandboxes import Sites
from pentagym.bridges.harbor.verifier import Verifier, combine, reaches
from pentagym.core.description import Description
from pentagym.core.errors import InputError, LimitReached
from pentagym.core.rollout import Rollout, Score
from pentagym.core.settings import Limits
from pentagym.core.status import Status
from pentagym.core.task import Task
from pentagym.harness.agents.command import Command
from pentagym.harness.episode import Episode, Harness
from pentagym.harness.tool_loop import ToolLoop
from pentagym.system import threads

if TYPE_CHECKING:
    from pentagym.analysis.check.probes import Probed


class Trials:
    """The harness. It runs the tests too, as a later step depends on an earlier one's reward."""

    def __init__(self, plans: dict[str, Plan], sites: Sites, agent: Harness) -> None:
        self._plans = plans
        self._sites = sites
        self._options = sites.options
        self._agent = agent

    def __fingerprint__(self) -> Description:
        """The plans are left out: the tasks have their own digests, wherever they lie."""
        options, agent = self._options, self._agent
        loop = agent if isinstance(agent, ToolLoop) else None  # ours, as users cannot give one
        return Description(
            "harbor.harness",
            images=options.images,
            network=options.network,
            variables=options.variables,
            as_root=options.as_root,
            guard_programs=options.guard_programs,
            reward=options.reward,
            command_timeout=options.command_timeout,
            disk_mb=options.disk_mb,
            system=loop and loop._system,
            max_turns=loop and loop._max_turns,
            harness=None if loop else agent,
        )

    async def __call__(self, episode: Episode) -> None:
        plan = self.plan_of(episode.task)
        site = await self._sites.make(plan.place, plan.folder, plan.steps[0].network)
        episode.state = terminal = Terminal(plan, site, self._options)
        endings = [Status.FINISHED]
        async with AsyncExitStack() as held:
            work = await hire(self._agent, episode, held)
            held.push_async_callback(site.sandbox.close)
            await site.start()
            for step in plan.steps:
                await site.prepare(step)
                verifier = await Verifier.watching(self._sites, site, step.verification)
                endings.append(await _attempt(episode, work, step))
                verdict = terminal.verdicts[step.name] = await verifier.verify()
                if verdict.final or not reaches(verdict.rewards, step.min_reward):
                    break
        # A budget that ran out in an early step is not forgotten.
        episode._rollout.status = max(endings, key=lambda ending: ending is not Status.FINISHED)

    def plan_of(self, task: Task) -> Plan:
        if task.id not in self._plans:
            raise InputError(f"Task {task.id} is none of those in the Harbor folder.")
        return self._plans[task.id]

    def with_agent(self, agent: Harness) -> Self:
        other = copy.copy(self)
        other._agent = agent
        return other

    async def close(self) -> None:
        await threads.close(self._agent)

    def with_preset(self, name: str) -> Self:
        """For `--harness`."""
        old = self._agent
        if not isinstance(old, ToolLoop):
            raise InputError("it was given a harness of its own.")
        return self.with_agent(Command.preset(name, system=old._system, max_turns=old._max_turns))

    async def _probe(self, tasks: list[Task], limits: Limits, result: "Probed") -> None:
        """For `check`."""
        from pentagym.bridges.harbor.check import probe

        await probe(self, tasks, limits, result)


def verifier(rollout: Rollout) -> Score:
    terminal: Terminal = rollout.state
    strategy = terminal._plan.config.multi_step_reward_strategy
    return combine(terminal.verdicts, strategy, terminal._options.reward)


async def _attempt(episode: Episode, work: Work, step: Step) -> Status:
    """Each step is a new conversation. Work that ran out of a budget is still tested."""
    rollout, task = episode._rollout, episode.task
    if episode.state.verdicts:
        rollout.task = replace(task, prompt=step.instruction)
    episode.state._seconds_left = step.seconds or math.inf
    try:
        await work(step)
    except LimitReached as limit:
        return limit.status
    finally:
        rollout.task = task
    return rollout.status
