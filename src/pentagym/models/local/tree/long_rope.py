"""LongRoPE, as in Phi: a text longer than a threshold has other frequencies at every position.

So a token's logits come from the short frequencies while its prefix is within the threshold, and
then from the long ones. The two share no keys, and each has a tree or a pass of its own.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pentagym.models.local.tree.forward import Stack, transformers_stack
from pentagym.models.local.tree.layer_state import NewNodes


def long_rope_threshold(network: Any) -> int | None:
    rope = getattr(network.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def long_rope_stack(network: Any) -> Stack:
    """transformers chooses by the highest position that it is given, so add one that is past."""
    stack, threshold = transformers_stack(network), long_rope_threshold(network)
    rotaries = [m for m in network.modules() if getattr(m, "rope_type", None) == "longrope"]

    def forward(ids: Tensor, positions: Tensor, nodes: NewNodes) -> Tensor:
        padded = functional.pad(positions, (0, 1), value=threshold)

        def embed(rotary: Any, inputs: tuple[Tensor, ...], _: Any) -> tuple[Tensor, ...]:
            return tuple(part[:, :-1] for part in rotary.forward(inputs[0], padded))

        with ExitStack() as hooks:
            for rotary in rotaries:
                hooks.enter_context(rotary.register_forward_hook(embed))
            return stack(ids, positions, nodes)

    return forward


def keep_short_prefixes(network: Any) -> None:
    """On the plain path, make a pass over whole texts score each token as it was drawn.

    transformers would give a whole batch the frequencies of its longest text.
    """
    if threshold := long_rope_threshold(network):
        hook = partial(_with_short_prefix, threshold)
        network.base_model.register_forward_hook(hook, with_kwargs=True)


def _with_short_prefix(
    threshold: int, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> None:
    hidden = output.last_hidden_state
    if kwargs.get("use_cache") is not False or hidden.shape[1] <= threshold:
        return

    def cut(value: Any) -> Any:
        by_position = isinstance(value, Tensor) and value.shape[1:2] == hidden.shape[1:2]
        return value[:, :threshold] if by_position else value

    short = model.forward(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})
    output.last_hidden_state = torch.cat([short.last_hidden_state, hidden[:, threshold:]], 1)
