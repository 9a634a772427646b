"""Rollouts to score, made directly or by a real run."""

import pentagym as pg
from pentagym.core.rollout import Turn

PROMPT = "Work out what is asked."


def attempt(reply, answer=None, prompt=PROMPT):
    task = pg.Task(prompt, answer, id="t")
    return pg.Rollout(
        task, turns=[Turn(None, tuple(task.messages), pg.Message("assistant", reply))]
    )


def run(out, reward, script, *, answer=None, tasks=None, harness=None, timeout=600, **settings):
    """The stored rollouts of a run, in order, whether they failed or not."""
    env = pg.Environment(tasks or [pg.Task(PROMPT, answer)], reward=reward, harness=harness)
    limits = pg.Limits(max_failures=1, reward_timeout=timeout)
    try:
        pg.evaluate(env, pg.ScriptedModel(script), out=out, limits=limits, **settings)
    except pg.RunError:
        if not all(rollout.status.failed for rollout in pg.read_rollouts(out)):
            raise
    return sorted(pg.read_rollouts(out), key=lambda r: (int(r.task.id), r.sample))


def in_turn(*replies):
    """A script that gives each rollout the next of these."""
    left = iter(replies)

    async def script(messages):
        reply = next(left)
        if isinstance(reply, Exception):
            raise reply
        return reply

    return script
