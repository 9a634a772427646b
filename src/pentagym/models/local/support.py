"""Decide whether the token tree gives a model's own results, and switch it on if so."""

from typing import Any

import torch

from pentagym.core.errors import describe
from pentagym.models.local.attention import TREE_ATTENTION, head_logits, tree_forward
from pentagym.models.tree import TokenTree

# The second sequence forks from the first, so its nodes are not where its positions are.
_PROBE = ([3, 4, 5, 6, 7, 8, 9, 10, 11], [3, 4, 5, 12, 13, 14, 15, 16, 17])


def enable_tree(network: Any) -> str | None:
    """Switch the network to tree attention, or leave it as it is and return the reason."""
    if reason := _ruled_out(network):
        return reason
    with torch.no_grad():
        ids = torch.tensor(_PROBE, device=network.device)
        expected = network(input_ids=ids, use_cache=False).logits.float()
        usual = network.config._attn_implementation
        network.set_attn_implementation(TREE_ATTENTION)
        if reason := _mismatch(network, expected):
            network.set_attn_implementation(usual)
    return reason


def _ruled_out(network: Any) -> str | None:
    """What a short probe could miss, because it only shows in long sequences."""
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
    tree = TokenTree()
    paths = torch.tensor([list(tree.add(ids)) for ids in _PROBE], device=network.device)
    try:
        hidden = tree_forward(network, tree, 0, len(tree), lambda _, key, value: (key, value))
        actual = head_logits(network, hidden)[paths]
    except Exception as error:  # any model code may run here; whatever it is, plain still works
        return f"a trial on the tree failed ({describe(error)})"
    tolerance = 1e-3 if network.dtype == torch.float32 else 5e-2
    if not (actual - expected).norm() <= tolerance * expected.norm():
        return "a trial on the tree gave other logits than the plain model"
    return None
