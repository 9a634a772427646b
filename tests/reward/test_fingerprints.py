"""A resumed run must know its reward again, and a Ray worker must be able to receive it."""

import asyncio
import os
import pickle
import subprocess
import sys
from contextlib import suppress

from reward.attempts import attempt

import pentagym as pg
from pentagym import reward as r
from pentagym.core.errors import RewardFailure
from pentagym.reward.scoring import name_of, score
from pentagym.rollout.fingerprint import digest


def nested(kind, depth=10):
    return {"items": nested(kind, depth - 1)} if depth else {"type": kind}


def rewards():
    model = pg.ScriptedModel(["No idea."])
    return [
        *(r.exact_match, r.normalized_match, r.multiple_choice, r.math_equal, r.field_f1),
        *(r.number_close(rel=0.1), r.number_close(abs=0.1), r.number_close(abs=0.2)),
        *(r.json_schema(nested("string")), r.json_schema(nested("integer"))),
        *(r.final_state(str), r.final_state(bool)),
        *(r.length_penalty(), r.length_penalty(free=1, limit=10), r.turn_penalty()),
        *(r.judge_reference(model), r.judge_reference(model, max_tokens=9)),
        *(r.judge_rubric(model, c) for c in ("Right", "Kind", {"Right": 2})),
        *(r.judge_group(model), r.judge_group(model, goal="Be brief.")),
        *(pg.Rubric({r.judge_rubric(model, c): 1}) for c in ("Right", "Kind")),
    ]


def test_digests_tell_settings_apart():
    models = ["one", "two", *(pg.Endpoint(name, "http://judge.invalid") for name in "ab")]
    every = rewards() + [r.judge_reference(model) for model in models]
    assert len(set(map(digest, every))) == len(every)


def test_use_and_pickling_change_nothing():
    for reward in rewards():
        before = digest(reward)
        with suppress(RewardFailure):
            asyncio.run(score(reward, attempt("18", 18)))
        copy = pickle.loads(pickle.dumps(reward))
        assert digest(reward) == digest(copy) == before
        assert name_of(copy) in r.__all__


def in_new_process(code):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split()


def test_digests_are_the_same_in_another_process():
    code = "from reward.test_fingerprints import *; print(*map(digest, rewards()))"
    assert in_new_process(code) == " ".join(map(digest, rewards())).split()


def test_importing_rewards_loads_nothing_heavy():
    loaded = in_new_process("import sys, pentagym.reward; print(*sys.modules)")
    assert not {"aiohttp", "jsonschema", "math_verify", "sympy", "torch"} & set(loaded)
