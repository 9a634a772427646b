"""Scored rollouts of random ids, as if a policy had sampled them, and updates from them."""

import asyncio
from random import Random

from tiny_models import plain_logprobs

import pentagym as pg
from pentagym.core.rollout import Tokens, Turn
from pentagym.trainer.algorithms import GRPO, policy_loss
from pentagym.trainer.local.backend import LocalBackend
from pentagym.trainer.local.replica import Replica

REWARDS = [[1, 0, 0, 0.5], [0.2, None, 0.9, 0.4], [3, 1, 1, -1]]


def make_groups(policy, rewards=REWARDS, *, turns=2, noise=0.0, age=0, temperature=1.0, seed=0):
    """The sampler's logprobs are the policy's, off by `noise`, and from `age` versions ago."""
    random = Random(seed)

    def ids(low, high):
        return [random.randrange(5, 90) for _ in range(random.randint(low, high))]

    def attempt(prompt, reward):
        rollout, so_far = pg.Rollout(pg.Task("t"), score=None), []
        for at in range(turns):
            new, reply = ids(1, 3) if at else prompt, ids(1, 6)
            so_far += new + reply
            true = plain_logprobs(policy, so_far, temperature)[-len(reply) :].tolist()
            told = [value + random.gauss(0, noise) for value in true]
            tokens = Tokens(new, reply, told, policy.version - age)
            said = pg.Message("assistant", "")
            rollout.turns.append(Turn(at - 1 if at else None, (), said, tokens=tokens))
        rollout.score = None if reward is None else pg.Score(reward)
        return rollout

    system = ids(8, 8)
    prompts = [system + ids(2, 6) for _ in rewards]
    return [[attempt(p, r) for r in group] for p, group in zip(prompts, rewards, strict=True)]


class Learner:
    """The middle of an RL step, from scored groups to an update of the local back end."""

    def __init__(self, policy, lr, algorithm=GRPO, teacher=None):
        self.policy, self.lr = policy, lr
        self.algorithm = algorithm if teacher is None else algorithm.with_teacher()
        self.backend = LocalBackend("tiny", policy, bool(algorithm.kl), teacher)

    def update(self, groups, temperature):
        advantages = [self.algorithm.advantages(group) for group in groups]
        sequences, loss = policy_loss(self.algorithm, advantages, temperature, self.policy.version)
        return asyncio.run(self.backend.update(sequences, loss, self.lr))

    def informative(self, groups):
        return [self.algorithm.informative(self.algorithm.advantages(group)) for group in groups]

    def save(self, folder, step):
        asyncio.run(self.backend.save(folder / "checkpoints", step))

    def load(self, folder):
        return asyncio.run(self.backend.load(folder / "checkpoints"))


def gradients_of(learner, groups, monkeypatch, temperature=1.0):
    """The update, and its gradient before clipping. The weights are left as they were."""
    found = {}

    def keep(replica, lr):
        found.update({name: weight.grad.clone() for name, weight in replica.weights.items()})
        return 0.0

    version = learner.policy.version
    with monkeypatch.context() as patch:
        patch.setattr(Replica, "_step", keep)
        update = learner.update(groups, temperature)
    learner.policy.version = version
    return update, found
