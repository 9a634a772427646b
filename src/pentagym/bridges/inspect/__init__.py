"""Inspect AI's tasks, with their own solvers and scorers. Inspect runs in its own Python.

`inspect:TASK` starts at `environment`, which starts `outside.service` there. `harness` sends it
one sample for each rollout.
"""

import json
from collections.abc import Callable
from typing import Any

from pentagym.environment.environment import Environment


def find(address: str) -> Callable[..., Environment]:
    """Return a function of the bridge's options and the task's arguments."""

    def make(
        *,
        reward: str | None = None,
        held_out: float | None = None,
        judge: Any = None,
        judge_base_url: str | None = None,
        judge_api_key_env: str | None = None,
        one_judge: bool = False,
        policy_roles: str = "",
        requires: str = "",
        python: str | None = None,
        **arguments: Any,
    ) -> Environment:
        from pentagym.bridges.inspect.environment import environment
        from pentagym.replay.environment import open_judge

        if judge is None or isinstance(judge, str):
            judge = open_judge(judge, judge_base_url, judge_api_key_env)
        texts = {n: v if isinstance(v, str) else json.dumps(v) for n, v in arguments.items()}
        given = dict(sorted(texts.items()))
        return environment(
            address,
            given,
            reward,
            held_out,
            judge,
            requires.split(),
            python,
            policy_roles=sorted(policy_roles.split()),
            one_judge=one_judge,
        )

    return make
