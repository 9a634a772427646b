"""Images in a forward pass over the token tree: their features, and the positions around them.

The tower is frozen, so an image's features are computed once. Hooks put them in place of the
placeholders' embeddings, whichever stack runs the layers.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import groupby
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pentagym.core.errors import RunError
from pentagym.models.image_processor import ImageProcessor, find_image_processor
from pentagym.models.local.memory import machine_bytes
from pentagym.models.local.tree.forward import VISION
from pentagym.models.local.tree.support import is_on_tree
from pentagym.models.local.tree.token_tree import TokenTree
from pentagym.models.templates.images import PromptImage, look_up

_MEMORY_SHARE = 8  # features may take an eighth of the machine's memory

_pass: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("pass", default=None)
"""Which of the running pass's nodes are of images, [1, nodes], and their features."""


def add_vision(network: Any, name: str, size: int | None = None) -> ImageProcessor | str:
    """Let the network take images, and return its processor; or return why it cannot."""
    processor = find_image_processor(name, network.config, size)
    if isinstance(processor, str):
        return processor
    if not is_on_tree(network):
        return "it takes the plain path, and images need the token tree"
    setattr(network, VISION, Vision(network.base_model, processor))
    network.get_input_embeddings().register_forward_hook(_place_features)
    network.get_decoder().register_forward_pre_hook(_add_deepstack, with_kwargs=True)
    return processor


class Vision:
    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self.capacity = machine_bytes() // _MEMORY_SHARE
        self._model, self._processor = model, processor
        self._features: OrderedDict[int, Tensor] = OrderedDict()  # on the CPU, the oldest first
        self._bytes = 0
        self._shifts: WeakKeyDictionary[TokenTree, dict[int, int]] = WeakKeyDictionary()
        self._has_grids = False

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a network, for decoding or sharding, share its tower and the features."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Vision, (self._model, self._processor)

    @contextmanager
    def inputs(self, tree: TokenTree, start: int, stop: int) -> Iterator[tuple[Any, Any]]:
        """The ids and the positions of these nodes, for a pass that runs inside this block."""
        tokens, placeholder = tree.tokens[start:stop], self._processor.placeholder
        places = [look_up(key) for key in tokens if key < 0]
        self._has_grids = self._has_grids or bool(places and places[0][0].layout.columns)
        positions = self._positions(tree, start, stop)
        ids = [placeholder if token < 0 else token for token in tokens]
        entered = _pass.set(self._placed(tokens, places) if places else None)
        try:
            yield [ids], positions
        finally:
            _pass.reset(entered)

    def _placed(self, tokens: Any, places: list[tuple[PromptImage, int]]) -> tuple[Tensor, Tensor]:
        runs = groupby(places, lambda place: place[0])
        rows = [self._features_of(shown)[:, [index for _, index in run]] for shown, run in runs]
        device = self._model.device
        mask = torch.tensor([[token < 0 for token in tokens]], device=device)
        return mask, torch.cat(rows, 1).to(device)

    def _features_of(self, shown: PromptImage) -> Tensor:
        """[levels, positions, width]: the embeddings, and what DeepStack adds after each layer."""
        if (features := self._features.pop(shown.first_key, None)) is None:
            features = self._encode(shown)
            self._bytes += features.nbytes
        self._features[shown.first_key] = features
        while self._bytes > self.capacity and len(self._features) > 1:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return features

    def _encode(self, shown: PromptImage) -> Tensor:
        model = self._model
        if self._processor.show(shown.image).layout != shown.layout:
            raise RunError(
                f"{model.name_or_path} cuts an image into other tokens than the model in training "
                "does, so it cannot score them. Give both one --image-size."
            )
        model.set_attn_implementation({"vision_config": "sdpa"})  # its patches are not on the tree
        with torch.inference_mode(mode=False), torch.no_grad():  # training reads them too
            pixels = self._processor.pixels(shown.image)
            output = model.get_image_features(**{k: v.to(model.device) for k, v in pixels.items()})
            levels = output.pooler_output, *(output.get("deepstack_features") or ())
            return torch.stack([torch.cat([*level]).flatten(0, -2) for level in levels]).cpu()

    def _positions(self, tree: TokenTree, start: int, stop: int) -> list[Any]:
        """[1, nodes], or with Qwen's images [3, 1, nodes]: time, row and column.

        An image's grid starts at the position that text would have had, and takes only as many
        positions as its longer side. That shifts all that follows it.
        """
        depths = tree.depths[start:stop]
        if not self._has_grids:
            return [depths]
        shifts = self._shifts.setdefault(tree, {-1: 0})
        tokens, parents = tree.tokens[start:stop], tree.parents(start, stop)
        firsts = [d + _shift(tree, p, shifts) for d, p in zip(depths, parents, strict=True)]
        if min(tokens) >= 0:
            return [firsts]
        axes: list[list[int]] = [[], [], []]
        for token, first in zip(tokens, firsts, strict=True):
            index, cell = _cell(token) if token < 0 else (0, (0, 0))
            for axis, offset in zip(axes, (0, *cell), strict=True):
                axis.append(first - index + offset)
        return [[axis] for axis in axes]


def _cell(key: int) -> tuple[int, tuple[int, int]]:
    """The index of an image's position, and its row and column."""
    shown, index = look_up(key)
    return index, divmod(index, shown.layout.columns or 1)


def _shift(tree: TokenTree, node: int, known: dict[int, int]) -> int:
    """Position minus depth for text after `node`, counting the images that have ended by then.

    It reads only ancestors of new nodes. The images of other paths may have been let go.
    """
    pending = []
    while node not in known:
        pending.append(node)
        (node,) = tree.parents(node, node + 1)
    shift = known[node]
    for node in reversed(pending):
        if (key := tree.tokens[node]) < 0:
            shown, index = look_up(key)
            _, positions, columns = shown.layout
            if columns and index == positions - 1:
                shift += max(columns, positions // columns) - positions
        known[node] = shift
    return shift


def _place_features(embedding: Any, inputs: Any, embedded: Tensor) -> Tensor:
    if (placed := _pass.get()) is None:
        return embedded
    mask, features = placed
    return embedded.masked_scatter(mask[..., None], features[0].to(embedded.dtype))


def _add_deepstack(decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if (placed := _pass.get()) is None or len(placed[1]) == 1:
        return args, kwargs
    mask, features = placed
    return args, kwargs | {"visual_pos_masks": mask, "deepstack_visual_embeds": [*features[1:]]}
