"""Who works on a task's steps: our shell loop, a program, the user's function, or the oracle."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from pentagym.bridges.harbor.config import Options
from pentagym.bridges.harbor.plans import Plan, Step
from pentagym.bridges.harbor.sandboxes import Site, fate
from pentagym.bridges.harbor.verifier import Verdict
from pentagym.core.errors import LimitReached
from pentagym.core.status import Status
from pentagym.harness.agents.command import Command, prompt_text
from pentagym.harness.episode import Episode, Harness
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import Toolbox, tool, tools_of
from pentagym.harness.workspace import show

_ORACLE_SECONDS = 3600.0

Work = Callable[[Step], Awaitable[object]]
"""Does one step. The episode's task has that step's prompt."""


class Terminal:
    """The rollout's state."""

    def __init__(self, plan: Plan, site: Site, options: Options) -> None:
        self.sandbox = site.sandbox
        self.verdicts: dict[str, Verdict] = {}
        self.notes: list[str] = []
        self._plan, self._site, self._options = plan, site, options
        self._seconds_left = math.inf

    @tool
    async def shell(self, command: str) -> str:
        """Run a shell command. The current folder and variables are kept."""
        if self._seconds_left > 0:
            seconds = min(self._options.command_timeout, self._seconds_left)
            result = await self.sandbox.shell(command, timeout=seconds)
            self._seconds_left -= result.seconds
        if self._seconds_left <= 0:
            raise LimitReached(Status.OUT_OF_TIME)
        return show(result)


def shell_loop(system: str | None, max_turns: int) -> ToolLoop:
    loop = ToolLoop(system=system, max_turns=max_turns)
    # The loop is not to make the state: one Terminal lasts through all the steps.
    loop._toolbox = Toolbox(tools_of(Terminal), in_order=True)
    return loop


async def hire(agent: Harness, episode: Episode, held: AsyncExitStack) -> Work:
    """Call it before the sandbox starts."""
    if not isinstance(agent, Command):
        return lambda step: agent(episode)
    await agent._wait_for_room(held)
    arrive = await agent._furnish(episode, episode.state.sandbox, held)

    async def work(step: Step) -> None:
        limits = [limit for limit in (step.seconds, agent._budget.max_seconds) if limit]
        budget = replace(agent._budget, max_seconds=min(limits, default=None))
        await agent._run(episode, await arrive(), prompt_text(episode.task, agent._system), budget)

    return work


@dataclass(frozen=True)
class Script:
    """Stands in for a policy, for `check`. With no command, it runs each step's solve.sh."""

    command: str | None = None

    async def __call__(self, episode: Episode) -> None:
        terminal: Terminal = episode.state
        await episode.chat(episode.task.messages)  # a rollout must have a turn
        if self.command is not None:
            await terminal.shell(self.command)
            return
        plan = terminal._plan
        step = plan.steps[len(terminal.verdicts)]
        assert step.solution is not None
        await terminal._site.upload(step.solution, "/solution", ignoring=True)
        variables = terminal._options.expand(plan.config.solution.env)
        result = await terminal.sandbox.run_with(
            "/solution/solve.sh 2>&1",
            {"DEBIAN_FRONTEND": "noninteractive"} | variables,
            step.seconds or _ORACLE_SECONDS,
        )
        terminal.notes += [f"solve.sh {fate(result)}"] if result.exit_code else []
