"""Short ways for tests to run an environment against a script."""

import tempfile

import pentagym as pg


def call(tool, /, **arguments):
    return {"name": tool, "arguments": arguments}


def run_one(model, harness=None, reward=lambda rollout: 1, task="Hi", **limits):
    """One rollout, as read back from its run folder. `model` may be a script."""
    model = model if hasattr(model, "complete") else pg.ScriptedModel(model)
    env = pg.Environment([task], harness=harness, reward=reward)
    with tempfile.TemporaryDirectory() as out:
        pg.evaluate(env, model, out=out, limits=pg.Limits(max_failures=1, **limits))
        (rollout,) = pg.read_rollouts(out)
    return rollout
