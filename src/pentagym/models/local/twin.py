"""A twin of the network that decodes faster on a CPU."""

import copy
from itertools import chain
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer

from pentagym.models.local.llama_stack import LlamaStack, is_llama_stack
from pentagym.models.local.merged import MergedLinear, mergeable


def decoding_twin(network: Any) -> Any:
    """The same modules over the same tensors, but with merged linear layers.

    Other devices decode with the network itself: a second copy of the weights would take the
    memory that the cache needs, and merging in bf16 would round small updates away.
    """
    if network.device.type != "cpu":
        return network
    replaced: dict[int, Any] = {id(t): t for t in chain(network.parameters(), network.buffers())}
    # An adapter that cannot be merged is shared as it is, along with the layers inside it.
    replaced |= {id(m): m for m in network.modules() if isinstance(m, BaseTunerLayer)}
    replaced |= {id(m): MergedLinear(m) for m in network.modules() if mergeable(m)}
    if is_llama_stack(network.base_model):
        replaced[id(network.base_model)] = LlamaStack(network.base_model)
    return copy.deepcopy(network, replaced)


def forget(twin: Any) -> None:
    """Free the merged weights. They are made again, from the newest, when next used."""
    for module in twin.modules():
        if isinstance(module, MergedLinear):
            module.forget()
