"""Continuous batching on the token tree.

Prompts and sampled tokens go into one tree, and a step computes the nodes that are new. That one
rule shares prefixes across tasks, samples and turns, and gives samples that agree a single row.
"""

from collections import defaultdict, deque

import torch

from pentagym.models.local.attention import head_logits, tree_forward
from pentagym.models.local.cache import NodeCache
from pentagym.models.local.jobs import Job, draw
from pentagym.models.local.memory import cache_capacity
from pentagym.models.local.policy import Policy
from pentagym.models.local.twin import Twin
from pentagym.models.tree import Path, TokenTree

_FORWARD_NODES = 512
_LOGIT_ROWS = 64
_RECENT_PATHS = 1024


class TreeEngine:
    def __init__(self, policy: Policy, capacity: int | None = None) -> None:
        self.computed = 0
        self._policy = policy
        self._twin = Twin(policy.network)
        self._fixed_capacity = capacity
        self._capacity = 0
        self._version: int | None = None
        self.release()

    def release(self) -> None:
        self._twin.forget()
        self._tree = TokenTree()
        self._cache = NodeCache()
        self._running: dict[Job, Path] = {}
        self._recent: deque[Path] = deque(maxlen=_RECENT_PATHS)  # a next turn may continue these
        self._kept = 0

    @torch.inference_mode()
    def step(self, jobs: list[Job]) -> None:
        if self._version != self._policy.version:
            self.release()
            self._version = self._policy.version
            # Measured anew, since an optimiser or a teacher may have taken memory meanwhile.
            self._capacity = self._fixed_capacity or cache_capacity(self._policy.network)
        self._recent.extend(path for job, path in self._running.items() if job.done)
        self._running = {job: self._running[job] for job in jobs if job in self._running}
        waiting = [job for job in jobs if job not in self._running]
        if waiting and self._should_evict(waiting[0]):
            self._evict()
        for job, path in self._running.items():
            self._tree.extend(path, job.ids[-1])
        self._admit(waiting)
        self._compute()
        self._draw()

    @torch.inference_mode()
    def skip_prefill(self, prompts: list[list[int]]) -> None:
        """For timing decoding at a real length, after a first step. Release the engine then."""
        for prompt in prompts:
            self._tree.add(prompt)
        self._cache.fill(len(self._tree))

    def _room(self) -> int:
        """Free nodes, once every running job has all that it may still need."""
        promised = sum(job.max_tokens - len(job.ids) for job in self._running)
        return self._capacity - len(self._tree) - promised

    def _need(self, job: Job) -> int:
        return len(job.prompt) - self._tree.known(job.prompt) + job.max_tokens

    def _admit(self, waiting: list[Job]) -> None:
        room = self._room()
        for job in waiting:
            room -= self._need(job)
            if room < 0 and self._running:
                return
            self._running[job] = self._tree.add([*job.prompt, *job.ids])

    def _should_evict(self, job: Job) -> bool:
        # Evicting copies the cache, so it waits until there may be something to gain.
        worthwhile = not self._running or len(self._tree) - self._kept >= self._capacity // 8
        return worthwhile and self._need(job) > self._room()

    def _evict(self) -> None:
        """Keep only the running paths, and the latest finished ones that fit in half the cache."""
        old, self._tree = self._tree, TokenTree()
        sources: list[int] = []

        def move(path: Path) -> Path:
            moved = self._tree.add(old.tokens[node] for node in path)
            sources.extend(path[len(path) - (len(self._tree) - len(sources)) :])
            return moved

        self._running = {job: move(path) for job, path in self._running.items()}
        recent, self._recent = self._recent, deque(maxlen=_RECENT_PATHS)
        while recent and len(self._tree) + len(recent[-1]) <= self._capacity // 2:
            self._recent.appendleft(move(recent.pop()))
        self._cache.keep(sources)
        self._kept = len(sources)

    def _compute(self) -> None:
        tree, cache, twin = self._tree, self._cache, self._twin
        self.computed += len(tree) - cache.size
        while cache.size < len(tree):
            stop = min(len(tree), cache.size + _FORWARD_NODES)
            hidden = tree_forward(twin.network, tree, cache.size, stop, cache.remember, twin.stack)
            cache.finish(hidden)

    def _draw(self) -> None:
        alike: dict[tuple[int, float], list[Job]] = defaultdict(list)
        for job, path in self._running.items():
            alike[path[-1], job.temperature].append(job)
        rows = list(alike)
        for start in range(0, len(rows), _LOGIT_ROWS):
            chunk = rows[start : start + _LOGIT_ROWS]
            hidden = self._cache.hidden([node for node, _ in chunk])
            draw(head_logits(self._twin.network, hidden), [alike[row] for row in chunk])
