"""Random token trees, sampling on them, and a training pass against one sequence at a time."""

from random import Random

import torch
from tiny_models import plain_logprobs

from pentagym.models.local.engines import Job
from pentagym.trainer.local.passes import accumulate_gradients
from pentagym.trainer.sequences import TokenSequence


def random_tree(seed, count=12):
    """Each sequence forks from an earlier one anywhere, so some are prefixes or copies."""
    random = Random(seed)
    all_ids = [random.choices(range(200), k=110)]
    while len(all_ids) < count:
        stem = random.choice(all_ids)
        fork = random.choice(
            [0, random.randint(50, len(stem)), len(stem)] + [min(60, len(stem))] * 2
        )
        all_ids.append(
            stem[:fork] + random.choices(range(200), k=random.choice([0, 5, 55]) + 50 * (not fork))
        )
    trained = [sorted(random.sample(range(1, len(ids)), 20)) for ids in all_ids]
    return [TokenSequence(i, t, [], random.gauss()) for i, t in zip(all_ids, trained, strict=True)]


def play(engine, seed, count=8, temperature=1.0):
    """Jobs that fork anywhere, join at any step, and end at different ones."""
    random = Random(seed)
    waiting = [
        Job(each.ids, random.randint(2, 9), temperature, frozenset(), Random(random.random()))
        for each in random_tree(seed, count)
    ]
    jobs = []
    while waiting or not all(job.done for job in jobs):
        jobs += [waiting.pop() for _ in range(min(len(waiting), random.choice([0, 1, 4])))]
        if running := [job for job in jobs if not job.done]:
            engine.step(running)
    return jobs


def sequences_of(jobs):
    ids = [[*job.prompt, *job.ids] for job in jobs]
    return [
        TokenSequence(own, list(range(len(job.prompt), len(own))), job.logprobs, n - 2.5)
        for n, (own, job) in enumerate(zip(ids, jobs, strict=True))
    ]


def weighted(sequence, logprobs):
    return (sequence.advantage * logprobs.exp().sqrt()).sum()


def take_gradients(policy):
    gradients = {name: weight.grad for name, weight in policy.trainable().items()}
    policy.model.zero_grad()
    return {name: gradient for name, gradient in gradients.items() if gradient is not None}


def check_against_plain(policy, sequences, capacity, temperature=0.7, kept=None):
    found = {}

    def loss(batch, scored):
        parts = scored.logprobs.split([len(sequence.trained) for sequence in batch])
        found.update(zip(batch, parts, strict=True))
        return sum(map(weighted, batch, parts))

    computed = accumulate_gradients(policy, sequences, loss, temperature, capacity, kept=kept)
    actual = take_gradients(policy)
    for sequence in sequences:
        expected = plain_logprobs(policy, sequence.ids, temperature)[
            [t - 1 for t in sequence.trained]
        ]
        torch.testing.assert_close(found[sequence], expected, atol=2e-4, rtol=0)
        weighted(sequence, expected).backward()
    expected = take_gradients(policy)
    assert max(gradient.abs().max() for gradient in expected.values()) > 0.1
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=2e-3)
    return computed
