"""Runs in verifiers' environment. Writes what `pentagym-tools` says to settings that it bars."""

import asyncio
import json
import sys
from pathlib import Path

import verifiers.v1 as vf


async def refusal(agent, **taskset):
    given = {"agent": agent, "taskset": {"id": "pentagym-tools", **taskset}}
    try:
        env = vf.load_environment(vf.resolve_env_config(given))
        list(env.taskset)
        async with env.serving():
            return "It was accepted."
    except ValueError as error:
        return str(error)


async def main():
    return [
        await refusal({"harness": {"id": "null"}}),
        await refusal({"runtime": {"type": "docker"}}),
        await refusal({}, system_prompt=__file__),
    ]


Path(sys.argv[1]).write_text(json.dumps(asyncio.run(main())))
