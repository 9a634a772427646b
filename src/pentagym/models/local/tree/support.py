"""Decide whether the token tree gives a model's own results, and switch it on if so."""

from typing import Any

import torch

from pentagym.core.errors import describe
from pentagym.models.local.tree.attention import TREE_ATTENTION, Stack, head_logits, tree_forward
from pentagym.models.local.tree.token_tree import TokenTree

# The second sequence forks from the first, so its nodes are not where its positions are.
_PROBE = ([3, 4, 5, 6, 7, 8, 9, 10, 11], [3, 4, 5, 12, 13, 14, 15, 16, 17])


def enable_tree(network: Any) -> str | None:
    """Switch the network to tree attention, or leave it as it is and return the reason."""
    if reason := _ruled_out(network):
        return reason
    with torch.no_grad():
        ids = torch.tensor(_PROBE, device=network.device)
        expected = network(input_ids=ids, use_cache=False).logits.float()
        original = network.config._attn_implementation  # noqa: SLF001
        network.set_attn_implementation(TREE_ATTENTION)
        if reason := _mismatch(network, expected):
            network.set_attn_implementation(original)
    return reason


def matches_transformers(network: Any, stack: Stack) -> bool:
    """Check `stack` against transformers' layers, which a release or a user's patch may change."""
    with torch.no_grad():
        return _close(_on_tree(network, stack), _on_tree(network))


def _ruled_out(network: Any) -> str | None:
    """Reasons that a short probe could miss, because they show only in long sequences."""
    config = network.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if "sliding_attention" in kinds or (not kinds and getattr(config, "sliding_window", None)):
        return "it has sliding-window attention"
    if getattr(network, "_is_stateful", False) or "linear_attention" in kinds:
        return "it has recurrent layers"
    if others := kinds - {"full_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence length"
    if not network.is_backend_compatible():
        return "its attention cannot be replaced"
    return None


def _mismatch(network: Any, expected: torch.Tensor) -> str | None:
    try:
        actual = head_logits(network, _on_tree(network).flatten(0, 1)).view_as(expected)
    except Exception as error:  # any model code may run here; whatever it is, plain still works
        return f"a trial on the tree failed ({describe(error)})"
    if not _close(actual, expected, 1e-3 if network.dtype == torch.float32 else 5e-2):
        return "a trial on the tree gave other logits than the plain model"
    return None


def _on_tree(network: Any, stack: Stack | None = None) -> torch.Tensor:
    """The probe's final hidden states, [sequence, position, width]."""
    tree = TokenTree()
    paths = torch.tensor([list(tree.add(ids)) for ids in _PROBE], device=network.device)
    return tree_forward(network, tree, 0, len(tree), lambda _, k, v: (k, v), stack)[paths]


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
