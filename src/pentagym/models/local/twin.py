"""A twin of the network that decodes faster on a CPU."""

import copy
from itertools import chain
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer

from pentagym.models.local.attention import Stack, own_stack
from pentagym.models.local.llama import is_llama
from pentagym.models.local.llama_decoding import DecodingStack
from pentagym.models.local.merged import MergedLinear, mergeable
from pentagym.models.local.support import computes_alike


class Twin:
    """The same modules over the same tensors, but with merged linear layers.

    Other devices decode with the network itself: a second copy of the weights would take the
    memory that the cache needs, and merging in bf16 would round small updates away.
    """

    def __init__(self, network: Any) -> None:
        self.network = _with_merged_layers(network) if network.device.type == "cpu" else network
        self.stack: Stack = own_stack(self.network)
        modules = [*self.network.modules()]
        if is_llama(network.base_model):
            stack = DecodingStack(network.base_model)
            if computes_alike(network, stack):
                self.stack = stack
                modules += stack.modules()
        self._merged = [module for module in modules if isinstance(module, MergedLinear)]
        self.forget()

    def forget(self) -> None:
        """Free the merged weights. They are made again, from the newest, when next used."""
        for module in self._merged:
            module.forget()


def _with_merged_layers(network: Any) -> Any:
    replaced: dict[int, Any] = {id(t): t for t in chain(network.parameters(), network.buffers())}
    # An adapter that cannot be merged is shared as it is, along with the layers inside it.
    replaced |= {id(m): m for m in network.modules() if isinstance(m, BaseTunerLayer)}
    replaced |= {id(m): MergedLinear(m) for m in network.modules() if mergeable(m)}
    return copy.deepcopy(network, replaced)
