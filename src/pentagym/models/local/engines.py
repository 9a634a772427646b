"""The engines that sample from a local model.

`TreeEngine` does continuous batching on the token tree. `PlainEngine` serves the models that
cannot use the tree, through their own `generate`.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig

from pentagym.core.errors import InputError, RunError
from pentagym.models.local.cpu.activations import Activations
from pentagym.models.local.cpu.decode import CpuDecoder, DecodingStack
from pentagym.models.local.head import head_logits
from pentagym.models.local.memory import (
    cache_capacity,
    has_room_to_pack,
    kept_room,
    padded_capacity,
    state_capacity,
)
from pentagym.models.local.policy import Policy
from pentagym.models.local.precision import InFp32, WeightCopies
from pentagym.models.local.tree.cache import NodeCache
from pentagym.models.local.tree.decode import DecodeStep, PathTable
from pentagym.models.local.tree.forward import Stack, tree_forward
from pentagym.models.local.tree.graphs import DecodeGraphs
from pentagym.models.local.tree.layer_state import NewNodes
from pentagym.models.local.tree.long_rope import long_rope_stack, long_rope_threshold
from pentagym.models.local.tree.token_tree import NodePath, TokenTree
from pentagym.models.templates.grammar import Matcher

_FORWARD_NODES = 512
_LOGIT_ROWS, _GPU_LOGIT_ROWS = 64, 256  # each chunk of logits makes the host wait for a GPU
_RECENT_PATHS = 1024


@dataclass(eq=False)
class Job:
    """A sequence that is being sampled."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    random: Random
    """Each job has its own, so that its tokens do not depend on what shares the batch."""
    matcher: Matcher | None = None
    """Limits the draws to a grammar."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        """Whether the model itself chose to stop."""
        return bool(self.ids) and self.ids[-1] in self.stop_ids

    @property
    def done(self) -> bool:
        return self.ended or len(self.ids) >= self.max_tokens


class Engine(Protocol):
    computed: int
    """Tokens sent through the network so far."""

    def step(self, jobs: list[Job]) -> None:
        """Advance some of `jobs`, which must list every unfinished job that is still wanted."""

    def release(self) -> None:
        """Free the KV cache."""


class TreeEngine:
    """Prompts and sampled tokens go into one tree, and a step computes the nodes that are new.

    That shares prefixes across tasks, samples and turns, and gives equal samples a single row.
    Recurrent states are kept at forks, and where prompts and replies end. To branch anywhere else,
    the nodes since the last kept state are computed again.
    """

    def __init__(
        self,
        policy: Policy,
        capacity: int | None = None,
        *,
        graphs: bool | None = None,
        keep_activations: bool = False,
    ) -> None:
        """`graphs` pads decode steps to fixed shapes. By default it is on for CUDA alone."""
        self.computed = 0
        self._policy = policy
        device = policy.network.device
        self._fixed = device.type == "cuda" if graphs is None else graphs
        self.graphs = DecodeGraphs(device)
        self._decoder = CpuDecoder(policy.network, pack=has_room_to_pack(policy.network))
        self._fixed_capacity = capacity
        self._capacity = self._states = 0
        self._threshold = long_rope_threshold(policy.network)
        self._long = False
        self._first: set[Job] = set()  # the jobs that go before those of the other length
        self._version: int | None = None
        fused = keep_activations and isinstance(self._decoder.stack, DecodingStack)
        self._room = kept_room(policy.network) if fused and self._threshold is None else None
        self.release()

    def take_activations(self) -> Activations | None:
        """Free the KV cache, and return what was kept of the forward pass with these weights.

        The next `step` overwrites it.
        """
        kept = self._activations if self._version == self._policy.version else None
        self._reset()
        return kept

    def release(self) -> None:
        self._stores: dict[int, tuple[Tensor, Tensor]] = {}
        self._reset()

    def _reset(self) -> None:
        self._decoder.release()
        self._copies = WeightCopies()
        self._clear()

    def _clear(self) -> None:
        self._tree = TokenTree()
        self._cache = NodeCache()
        self._table = PathTable(self._policy.network.device)
        self._activations = self._room and Activations(self._tree, self._room, self._stores)
        self.graphs.release()
        self._running: dict[Job, NodePath] = {}
        # Finished paths, which a next turn may continue.
        self._recent: deque[NodePath] = deque(maxlen=_RECENT_PATHS)
        self._kept = 0

    @torch.inference_mode()
    def step(self, jobs: list[Job]) -> None:
        if self._version != self._policy.version:
            self._reset()
            self._version = self._policy.version
            # Measured anew, since an optimiser or a teacher may have taken memory meanwhile.
            self._capacity = self._fixed_capacity or cache_capacity(self._policy.network)
            self._states = state_capacity(self._policy.network)
        if self._threshold is not None:
            jobs = self._of_one_length(jobs, self._threshold)
        self._recent.extend(path for job, path in self._running.items() if job.done)
        self._running = {job: self._running[job] for job in jobs if job in self._running}
        waiting = [job for job in jobs if job not in self._running]
        if waiting and self._should_evict(waiting[0]):
            self._evict()
        step = self._extend()
        self._admit(waiting)
        with self._copies:
            if self._states:
                self._restore_states()
            self._compute(self._tree, self._cache, self._running.values(), step)
            self._draw()

    @torch.inference_mode()
    def skip_prefill(self, prompts: list[list[int]]) -> None:
        """For timing decoding at a real length, after a first step. Release the engine then."""
        ends = {self._tree.add(prompt)[-1] for prompt in prompts}
        self._cache.reserve(ends if self._states else (), (), self._states)
        self._cache.fill(len(self._tree))

    def _of_one_length(self, jobs: list[Job], threshold: int) -> list[Job]:
        """Under LongRoPE, the tree holds short texts or long ones, and the two take turns."""
        alike = [job for job in jobs if (len(job.prompt) + len(job.ids) > threshold) == self._long]
        if len(alike) == len(jobs):
            self._first = set(jobs)
        elif self._first.isdisjoint(alike):
            self._long, self._first = not self._long, set(jobs)
            self._clear()
            return self._of_one_length(jobs, threshold)
        return alike

    def _extend(self) -> DecodeStep | None:
        """Add each running job's last token. Returns the step for those that made a new node."""
        tree = self._tree
        new: dict[Job, NodePath] = {}
        for job, path in self._running.items():
            if self._states and len(job.ids) > 1:
                self._cache.pass_by(path[-1])
            tree.extend(path, job.ids[-1])
            if path[-1] == self._cache.size + len(new):
                new[job] = path
        self._table.advance(self._running)
        # A recurrent layer plans each pass on the host, so it cannot be padded or replayed.
        return self._table.step(new, fixed=self._fixed and not self._states) if new else None

    def _free_nodes(self) -> int:
        """Free nodes, once every running job has all that it may still need."""
        reserved = sum(job.max_tokens - len(job.ids) for job in self._running)
        return self._capacity - len(self._tree) - reserved

    def _nodes_needed(self, job: Job) -> int:
        return len(job.prompt) - len(self._tree.nodes_of(job.prompt)) + job.max_tokens

    def _admit(self, waiting: list[Job]) -> None:
        room, before = self._free_nodes(), len(self._running)
        for job in waiting:
            room -= self._nodes_needed(job)
            # A running job needs a state, and may leave one at a fork.
            crowded = 0 < self._states <= 2 * len(self._running)
            if (room < 0 or crowded) and self._running:
                break
            self._running[job] = self._tree.add([*job.prompt, *job.ids])
        if len(self._running) > before:  # neighbours read their shared prefix once
            self._running = dict(sorted(self._running.items(), key=lambda item: item[1]))

    def _should_evict(self, job: Job) -> bool:
        # Evicting copies the cache, so it waits until there may be something to gain.
        worthwhile = not self._running or len(self._tree) - self._kept >= self._capacity // 8
        return worthwhile and self._nodes_needed(job) > self._free_nodes()

    def _evict(self) -> None:
        """Keep only the running paths, and the latest finished ones that fit in half the cache."""
        old, self._tree = self._tree, TokenTree()
        sources: list[int] = []

        def move(path: NodePath) -> NodePath:
            moved = self._tree.add(old.tokens[node] for node in path)
            sources.extend(path[len(path) - (len(self._tree) - len(sources)) :])
            return moved

        self._running = {job: move(path) for job, path in self._running.items()}
        recent, self._recent = self._recent, deque(maxlen=_RECENT_PATHS)
        while recent and len(self._tree) + len(recent[-1]) <= self._capacity // 2:
            self._recent.appendleft(move(recent.pop()))
        self._cache.keep(sources)
        self._table.clear()
        self._kept = len(sources)

    def _restore_states(self) -> None:
        """Find each job the recurrent state that its new nodes go on from."""
        cache, paths = self._cache, self._running.values()
        needed = _last_before(paths, cache.size)
        for path in sorted(paths, key=lambda each: bisect_left(each, cache.size)):
            old = path[: bisect_left(path, cache.size)]
            if not 0 < len(old) < len(path) or cache.has_state(old[-1]):
                continue
            known = next((n for n in range(len(old), 0, -1) if cache.has_state(old[n - 1])), 0)
            tree, alone = TokenTree(), cache.prefix(old[:known])
            self._compute(tree, alone, [tree.add(self._tree.tokens[node] for node in old)])
            cache.reserve([old[-1]], needed, self._states)
            alone.copy_state(len(old) - 1, cache)

    def _compute(
        self,
        tree: TokenTree,
        cache: NodeCache,
        paths: Collection[NodePath],
        step: DecodeStep | None = None,
    ) -> None:
        """`step` has the first of the new nodes. Prompts share its pass, unless it is padded."""
        network, stack = self._decoder.network, self._stack(tree)
        self.computed += len(tree) - cache.size
        children = Counter(tree.parents(cache.size, len(tree)) if self._states else ())
        forks = {node for node, count in children.items() if count > 1}
        while cache.size < len(tree):
            # Equal parts, as a pass over a few left-over nodes would still read all the weights.
            left = len(tree) - cache.size
            layers, most = stack, math.ceil(left / max(1, round(left / _FORWARD_NODES)))
            if step and step.fixed:
                layers, most = partial(self.graphs.forward, stack, step, cache), step.count
            elif step:
                layers, most = partial(_decoding, stack, step), max(most, step.count)
            stop, step = min(len(tree), cache.size + most), None
            if self._states:
                needed = _last_before(paths, stop)
                kept = (node for node in needed | forks if cache.size <= node < stop)
                cache.reserve(kept, needed, self._states)
            cache.finish(tree_forward(network, tree, cache.size, stop, cache, layers))

    def _stack(self, tree: TokenTree) -> Stack:
        stack, kept = self._decoder.stack, self._activations
        if self._long:
            return long_rope_stack(self._decoder.network)
        # Greedy replies are for validation, and would take the room of those that are trained on.
        if kept and kept.tree is tree and any(job.temperature for job in self._running):
            assert isinstance(stack, DecodingStack)
            return partial(stack, kept=kept)
        return stack

    def _draw(self) -> None:
        by_row: dict[tuple[int, float, Matcher | None], list[Job]] = defaultdict(list)
        for job, path in self._running.items():
            by_row[path[-1], job.temperature, job.matcher].append(job)
        hidden, jobs = self._cache.hidden([row[0] for row in by_row]), list(by_row.values())
        size = _GPU_LOGIT_ROWS if self._fixed else _LOGIT_ROWS
        for start in range(0, len(jobs), size):
            logits = head_logits(self._decoder.network, hidden[start : start + size])
            draw(logits, jobs[start : start + size])


def _decoding(
    stack: Stack, step: DecodeStep, ids: Tensor, positions: Tensor, nodes: NewNodes
) -> Tensor:
    return stack(ids, positions, nodes.decoding(step))


def _last_before(paths: Collection[NodePath], stop: int) -> set[int]:
    """Each path's last node with a number below `stop`."""
    return {path[bisect_left(path, stop) - 1] for path in paths if path[0] < stop}


class PlainEngine:
    """Runs the waiting jobs to their end as one padded batch; later ones form the next.

    Under LongRoPE, a batch has short texts or long ones, and stops where a short one becomes long.
    """

    def __init__(self, policy: Policy) -> None:
        self.computed = 0
        self._network = policy.network
        self._threshold = long_rope_threshold(policy.network) or math.inf
        # Some models, such as RWKV, ignore the padding mask, or count padding in their positions.
        # Llama 4 does so only after thousands of tokens, where no trial would show it.
        tuned = getattr(policy.network.config.get_text_config(), "attn_temperature_tuning", False)
        self._batches = not tuned and self._agrees_with_forward([[3, 4, 5, 6, 7, 8], [9, 10]])
        if not (self._batches or self._agrees_with_forward([[9, 10]])):
            raise InputError(
                f"{policy.network.name_or_path} cannot be sampled from: its `generate` gives other "
                "logits than its forward pass."
            )

    def release(self) -> None:
        """Nothing outlives a step."""

    def step(self, jobs: list[Job]) -> None:
        long = [len(job.prompt) + len(job.ids) > self._threshold for job in jobs]
        alike = [job for job, its in zip(jobs, long, strict=True) if its == long[0]]
        batch = _first_batch(alike, self._network) if self._batches else jobs[:1]
        with WeightCopies():
            self._generate(batch)
        self.computed += sum(len(job.prompt) + len(job.ids) - 1 for job in batch)

    def _agrees_with_forward(self, prompts: list[list[int]]) -> bool:
        if self._network.dtype == torch.float32:
            return self._gap(prompts) <= 2e-3
        if self._gap(prompts) <= 0.5:
            return True
        with suppress(RuntimeError), InFp32():  # some GPU kernels take no fp32
            return self._gap(prompts) <= 2e-3
        return False

    @torch.no_grad()
    def _gap(self, prompts: list[list[int]]) -> float:
        network = self._network
        jobs = [Job(prompt, 3, 1.0, frozenset(), Random(0)) for prompt in prompts]
        self._generate(jobs)
        ids = torch.tensor([[*jobs[-1].prompt, *jobs[-1].ids]], device=network.device)
        logprobs = network(input_ids=ids, use_cache=False).logits[0, -4:-1].float().log_softmax(-1)
        pairs = zip(logprobs, jobs[-1].ids, jobs[-1].logprobs, strict=True)
        return max(abs(float(row[token]) - drawn) for row, token, drawn in pairs)

    @torch.no_grad()
    def _generate(self, batch: list[Job]) -> None:
        texts = [[*job.prompt, *job.ids] for job in batch]
        width = max(map(len, texts))
        ids = [[0] * (width - len(text)) + text for text in texts]
        mask = [[0] * (width - len(text)) + [1] * len(text) for text in texts]
        most = max(job.max_tokens - len(job.ids) for job in batch)
        if width <= self._threshold:
            most = int(min(most, self._threshold + 1 - width))
        network, own = self._network, self._network.generation_config
        # The model's own settings, such as a repetition penalty, would alter the logits.
        network.generation_config = GenerationConfig(pad_token_id=0)
        # Not every model knows that only the last position's logits are wanted.
        head = network.get_output_embeddings()
        hook = head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        try:
            network.generate(
                input_ids=torch.tensor(ids, device=network.device),
                attention_mask=torch.tensor(mask, device=network.device),
                max_new_tokens=most,
                logits_processor=[lambda input_ids, scores: _force_draws(batch, scores)],
                stopping_criteria=[lambda input_ids, *_, **__: _done(batch, input_ids)],
            )
        finally:
            hook.remove()
            network.generation_config = own


def draw(logits: Tensor, jobs_by_row: Sequence[Sequence[Job]]) -> None:
    """Give each job one token from its row of `logits`. A row's jobs share a temperature.

    There is no top-k or top-p: the trainer could not match a truncated distribution. Greedy
    jobs record logprobs at temperature 1. A job with a grammar has a row to itself, and records
    logprobs from before the mask.
    """
    temperatures = logits.new_tensor([jobs[0].temperature or 1.0 for jobs in jobs_by_row])
    heated = any(jobs[0].temperature not in (0, 1) for jobs in jobs_by_row)
    logprobs = torch.log_softmax(logits / temperatures[:, None] if heated else logits, -1)
    probabilities = logprobs.exp()
    for row, jobs in enumerate(jobs_by_row):
        if (matcher := jobs[0].matcher) is not None:
            logits[row].masked_fill_(~_allowed(matcher, logits[row]), -torch.inf)
            probabilities[row] = torch.softmax(logits[row] / temperatures[row], -1)
    cumulative = probabilities.cumsum_(-1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise RunError("The model's logits are not finite. If it is in training, lower --lr.")
    width = max(map(len, jobs_by_row))
    # Counting from the top keeps the points in (0, total], where no impossible token can be hit.
    shares = [
        1 - jobs[at].random.random() if at < len(jobs) else 1.0
        for jobs in jobs_by_row
        for at in range(width)
    ]
    points = logits.new_tensor(shares).view(-1, width) * totals
    tokens = torch.searchsorted(cumulative, points)
    if greedy := [row for row, jobs in enumerate(jobs_by_row) if jobs[0].temperature == 0]:
        tokens[greedy] = logits[greedy].argmax(-1, keepdim=True)
    chosen = logprobs.gather(1, tokens).tolist()
    for jobs, row_tokens, row_logprobs in zip(jobs_by_row, tokens.tolist(), chosen, strict=True):
        for job, token, logprob in zip(jobs, row_tokens, row_logprobs, strict=False):
            job.ids.append(token)
            job.logprobs.append(logprob)
            if job.matcher is not None and not job.ended:
                job.matcher.consume(token)


def _allowed(matcher: Matcher, logits: Tensor) -> Tensor:
    """A model may have more logits than its tokenizer has tokens, or fewer."""
    allowed = torch.zeros(len(logits), dtype=torch.bool)
    for mask in matcher.allowed():
        row = torch.frombuffer(bytearray(mask), dtype=torch.uint8)[: len(logits)]
        allowed[: len(row)] |= row.bool()
    return allowed.to(logits.device)


def _first_batch(jobs: list[Job], network: Any) -> list[Job]:
    longest = fitting = 0
    for count, job in enumerate(jobs, 1):
        if (length := len(job.prompt) + job.max_tokens) > longest:
            longest, fitting = length, padded_capacity(network, length)
        if count > fitting:
            return jobs[: count - 1]
    return jobs


def _force_draws(batch: list[Job], scores: Tensor) -> Tensor:
    """Draw as the tree engine does, and leave `generate` no other choice."""
    rows = [row for row, job in enumerate(batch) if not job.done]
    if rows:
        draw(scores[rows].float(), [[batch[row]] for row in rows])
    forced = torch.full_like(scores, -torch.inf)
    forced[range(len(batch)), [job.ids[-1] for job in batch]] = 0
    return forced


def _done(batch: list[Job], input_ids: Any) -> Tensor:
    return torch.tensor([job.done for job in batch], device=input_ids.device)
