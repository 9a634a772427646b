"""Random token trees, and the check of a training pass against one sequence at a time."""

from random import Random

import torch
from tiny_models import plain_logprobs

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
