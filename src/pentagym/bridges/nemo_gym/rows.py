"""Our tasks as NeMo Gym's data rows, and back. A row holds no answer: only a key to its task."""

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from pentagym import mixture
from pentagym.bridges.keys import KEY, digest_of
from pentagym.bridges.nemo_gym.transcript import write_inputs
from pentagym.core import dialect, responses
from pentagym.core.dialect import Json
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.environment import Environment
from pentagym.harness.episode import Episode
from pentagym.harness.tool_loop import ToolLoop
from pentagym.tasks.columns import NEMO_GYM_REQUEST


class Catalog:
    """A key is a digest of its task, so a row that is out of date finds none.

    The policy never sees a key. That matters, as Gym's agent lets it call any route as a tool.
    """

    def __init__(self, env: Environment, splits: Mapping[str, Iterable[Task]]) -> None:
        self._env = env
        self.splits = {name: {digest_of(t): t for t in tasks} for name, tasks in splits.items()}

    def task(self, row: Json) -> Task:
        key = dialect.optional(row, KEY, str)
        for tasks in self.splits.values():
            if key in tasks:
                return tasks[key]
        problem = "is missing" if key is None else "names none of the tasks served here"
        raise ValueError(f"{KEY} {problem}. Use the rows that this server wrote into its --out")

    def part(self, task: Task) -> Environment:
        """The environment whose harness plays this task."""
        return mixture.part_of(self._env._parts, task) if self._env._parts else self._env

    def rows(
        self, split: str, agent: str, tools: Mapping[ToolLoop, Iterable[ToolSpec]]
    ) -> Iterator[Json]:
        for key, task in self.splits[split].items():
            part, request = self.part(task), {"input": write_inputs(task.messages)}
            if (loop := plain_loop(part)) is not None:
                opening = loop._opening(cast(Episode, Rollout(task)))  # it reads only `task`
                request["input"] = write_inputs(opening)
                request["tools"] = [responses.write_tool(tool) for tool in tools[loop]]
            yield {
                "task_id": task.id,
                KEY: key,
                NEMO_GYM_REQUEST: request | dialect.present({"max_output_tokens": part.max_tokens}),
                "agent_ref": {"type": "responses_api_agents", "name": agent},
            }


def plain_loop(env: Environment) -> ToolLoop | None:
    """Its harness, if Gym's own agent does the same: a prompt, tool calls and one reply."""
    loop = env.harness
    return loop if type(loop) is ToolLoop and loop._user is None else None
