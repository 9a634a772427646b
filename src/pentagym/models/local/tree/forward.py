"""Run a transformers model over some nodes of a token tree."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from pentagym.models.local.tree.layer_state import Cache, NewNodes
from pentagym.models.local.tree.token_tree import TokenTree

Stack = Callable[[Tensor, Tensor, NewNodes], Tensor]
"""A model's layers: from the nodes' ids and positions to their final hidden states."""

VISION = "tree_images"
"""The attribute under which a network that takes images has its `ImageInputs`."""


class ImageInputs(Protocol):
    def inputs(
        self, tree: TokenTree, start: int, stop: int
    ) -> AbstractContextManager[tuple[Any, Any]]:
        """Those nodes' ids and positions, as lists. The pass must run inside the block."""


def tree_forward(
    network: Any, tree: TokenTree, start: int, stop: int, cache: Cache, stack: Stack
) -> Tensor:
    """Final hidden states, [stop - start, width], of those nodes. Earlier ones are cached."""
    device = network.device

    def run(ids: Any, positions: Any) -> Tensor:
        return stack(
            torch.tensor(ids, device=device),
            torch.tensor(positions, device=device),
            NewNodes(tree, start, stop, cache, device),
        )

    images: ImageInputs | None = vars(network).get(VISION)
    if images is None:
        return run([tree.tokens[start:stop]], [tree.depths[start:stop]])
    with images.inputs(tree, start, stop) as inputs:
        return run(*inputs)


def transformers_stack(network: Any) -> Stack:
    """The layers as transformers has them, which pass `token_tree` on to their kernels."""

    def forward(ids: Tensor, positions: Tensor, nodes: NewNodes) -> Tensor:
        output = network.base_model(
            input_ids=ids, position_ids=positions, use_cache=False, token_tree=nodes
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    return forward
