"""Decide whether the token tree gives a model's own results, and switch it on if so."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pentagym.core.errors import describe
from pentagym.models.local.head import head_logits
from pentagym.models.local.precision import InFp32
from pentagym.models.local.tree.attention import TREE_ATTENTION
from pentagym.models.local.tree.cache import NodeCache
from pentagym.models.local.tree.forward import Stack, transformers_stack, tree_forward
from pentagym.models.local.tree.long_rope import keep_short_prefixes
from pentagym.models.local.tree.scans import route_scans
from pentagym.models.local.tree.token_tree import TokenTree

# The second sequence forks from the first, so its nodes are not where its positions are.
_PROBE = ([3, 4, 5, 6, 7, 8, 9, 10, 11], [3, 4, 5, 12, 13, 14, 15, 16, 17])
_PROBE_WINDOW = 4

_RECURRENT = {"linear_attention", "hybrid"}
# Any other kind, such as chunked or sparse attention, may differ only in long sequences.
_KINDS = _RECURRENT | {"full_attention", "sliding_attention", "conv", "mlp", "moe"}


def enable_tree(network: Any) -> str | None:
    """Switch the network to the token tree, or ready it for the plain path and return why."""
    if reason := _try_tree(network):
        keep_short_prefixes(network)
    return reason


def _try_tree(network: Any) -> str | None:
    config = network.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - _KINDS:
        return f"it has {' and '.join(sorted(others))} layers"
    original = config._attn_implementation  # noqa: SLF001
    with torch.no_grad(), _narrow_windows(network):
        route_scans(network)
        recurrent, half = bool(kinds & _RECURRENT), network.dtype != torch.float32
        reason = _mismatch(network, recurrent, 5e-2 if half else 1e-3)
        if reason and half:  # not at first, since some GPU kernels take no fp32
            with InFp32():
                reason = _mismatch(network, recurrent, 1e-3)
    if reason:
        network.set_attn_implementation(original)
    return reason


def is_on_tree(network: Any) -> bool:
    return bool(network.config.get_text_config()._attn_implementation == TREE_ATTENTION)  # noqa: SLF001


@torch.no_grad()
def matches_transformers(network: Any, stack: Stack) -> bool:
    """Check `stack` against transformers' layers, which a release or a user's patch may change."""
    with _narrow_windows(network):
        actual, expected = (_probe(network, s)[0] for s in (stack, transformers_stack(network)))
    return _close(actual, expected)


@torch.no_grad()
def probed_cache(network: Any) -> NodeCache:
    """The cache after a few tokens, which shows what this network keeps in it."""
    return _probe(network, transformers_stack(network))[1]


@contextmanager
def _narrow_windows(network: Any) -> Iterator[None]:
    """So that the probe crosses every window. Past a real one, a wrong mask would hardly show."""
    config = network.config.get_text_config()
    context = vars(config).get("max_position_embeddings") or math.inf
    holders = config, *network.get_decoder().modules()
    sizes = ((each, vars(each).get("sliding_window")) for each in holders)
    # No text crosses a window as long as the context, such as Phi's.
    windows = [(each, size) for each, size in sizes if size and size < context]
    try:
        for holder, size in windows:
            holder.sliding_window = min(size, _PROBE_WINDOW)
        yield
    finally:
        for holder, size in windows:
            holder.sliding_window = size


def _mismatch(network: Any, recurrent: bool, tolerance: float) -> str | None:
    try:
        network.set_attn_implementation("eager")  # SDPA leaves out soft caps
        ids = torch.tensor(_PROBE, device=network.device)
        expected = network(input_ids=ids, use_cache=False).logits.float()
        network.set_attn_implementation(TREE_ATTENTION)
        hidden, cache = _probe(network, transformers_stack(network))
        actual = head_logits(network, hidden.flatten(0, 1)).view_as(expected)
    except Exception as error:  # any model code may run here; whatever it is, plain still works
        return f"a trial on the tree failed ({describe(error)})"
    if recurrent and not cache.has_scans:
        return "its recurrent layers are neither a delta rule nor Mamba 2"
    if not _close(actual, expected, tolerance):
        return "a trial on the tree gave other logits than the plain model"
    return None


def _probe(network: Any, stack: Stack) -> tuple[torch.Tensor, NodeCache]:
    """The final hidden states, [sequence, position, width], and the cache.

    It takes two passes, so that a layer with a state that the cache does not hold is found out.
    """
    tree, cache = TokenTree(), NodeCache()
    paths = [list(tree.add(ids)) for ids in _PROBE]
    for stop in (len(tree) - 3, len(tree)):
        cache.reserve([stop - 1], (), 1)
        cache.finish(tree_forward(network, tree, cache.size, stop, cache, stack))
    return torch.stack([cache.hidden(path) for path in paths]), cache


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
