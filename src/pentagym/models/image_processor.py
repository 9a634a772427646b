"""A vision-language model's processor: the pixels and the placeholders that it makes of an image.

Only its image processor is loaded, in the Pillow version. The whole one would need torchvision.
"""

import json
import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError, describe, require
from pentagym.core.media import Image
from pentagym.models.pretrained import find_file
from pentagym.models.templates.images import MAX_POSITIONS, Layout, PromptImage, prompt_image

_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
_QWEN = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
_CLASSES = _TILED | dict.fromkeys(_QWEN, "Qwen2VLImageProcessorPil")

_WHOLE, _IMAGES = "processor_config.json", "preprocessor_config.json"
_FILES = _WHOLE, _IMAGES, "video_preprocessor_config.json", "audio_tokenizer_config.json"
_RECENT_IMAGES = 4096
_laying_out = threading.Lock()


@dataclass
class ImageProcessor:
    """Its files are read when the first image comes."""

    folders: tuple[str, ...]
    """An adapter's and then its base model's. The first that has a processor is used."""
    config: Any
    size: int | None = None
    """`--image-size`."""
    _by_hash: OrderedDict[str, Layout] = field(default_factory=OrderedDict)
    _by_size: dict[tuple[int, int], Layout] = field(default_factory=dict)

    @property
    def placeholder(self) -> int:
        return int(self.config.image_token_id)

    def show(self, image: Image) -> PromptImage:
        """Raises ValueError for an image that is damaged, or that the processor refuses."""
        if (layout := self._by_hash.get(image.sha256)) is None:
            with _laying_out:  # a group's rollouts arrive together
                layout = self._by_hash.get(image.sha256) or self._layout(image.pil())
                self._by_hash[image.sha256] = layout
                if len(self._by_hash) > _RECENT_IMAGES:
                    self._by_hash.popitem(last=False)
                    self._by_size.clear()
        return prompt_image(image, layout)

    def pixels(self, image: Image) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        return dict(self._processor([image.pil()], return_tensors="pt"))

    def save(self, folder: Path) -> None:
        _write(self._files, folder)

    def _layout(self, pixels: Any) -> Layout:
        if pixels.size not in self._by_size:
            layout = self._tiles(pixels) if self.config.model_type in _TILED else self._grid(pixels)
            if layout.positions > MAX_POSITIONS:
                raise ValueError(f"an image would take over {MAX_POSITIONS:,} tokens")
            self._by_size[pixels.size] = layout
        return self._by_size[pixels.size]

    def _grid(self, pixels: Any) -> Layout:
        _, *patches = self._processor([pixels])["image_grid_thw"][0]
        rows, columns = (int(count) // self._processor.merge_size for count in patches)
        return Layout("<|image_pad|>" * (rows * columns), rows * columns, columns)

    def _tiles(self, pixels: Any) -> Layout:
        """Each tile, and then the whole image at the size of one."""
        made = self._processor([pixels], return_row_col_info=True)
        rows, columns, edge = made["rows"][0][0], made["cols"][0][0], self._tile_edge
        if rows and max(pixels.size) <= edge:
            _warn_of_enlarging(rows * columns + 1, edge)
        each, around = (edge // self._token_edge) ** 2, "<fake_token_around_image>"
        lines = (
            "".join(f"{around}<row_{r + 1}_col_{c + 1}>{'<image>' * each}" for c in range(columns))
            for r in range(rows)
        )
        tiles = "\n".join(lines) + "\n\n" if rows else ""
        text = f"{tiles}{around}<global-img>{'<image>' * each}{around}"
        return Layout(text, each * (rows * columns + 1))

    @property
    def _tile_edge(self) -> int:
        return int(self._processor.max_image_size["longest_edge"])

    @property
    def _token_edge(self) -> int:
        """The side of the square of pixels that becomes one token."""
        tower, tiled = self.config.vision_config, self.config.model_type in _TILED
        return int(
            tower.patch_size * (self.config.scale_factor if tiled else tower.spatial_merge_size)
        )

    @cached_property
    def _processor(self) -> Any:
        if (settings := _image_settings(self._files)) is None:
            raise InputError(f"{self.folders[0]} has no {_IMAGES}, so it cannot be given images.")
        return self._class.from_dict(dict(settings))

    @property
    def _class(self) -> Any:
        return getattr(require("transformers", "train"), _CLASSES[self.config.model_type])

    @cached_property
    def _files(self) -> dict[str, dict[str, Any]]:
        files = next(filter(None, map(_read, self.folders)), {})
        if self.size is None or (settings := _image_settings(files)) is None:
            return files
        own = self._class.from_dict(dict(settings))
        if self.config.model_type in _TILED:
            # The tower takes any tile up to its own, as it does the padded part of one.
            edge = min(self.size, self.config.vision_config.image_size)
            changes = {
                "size": {"longest_edge": self.size},
                "max_image_size": {"longest_edge": edge},
            }
            files.setdefault(_WHOLE, {})["image_seq_len"] = (edge // self._token_edge) ** 2
        else:
            least, most = min(own.size["shortest_edge"], self.size**2), self.size**2
            changes = {"size": {"shortest_edge": least, "longest_edge": most}}
        settings.pop("min_pixels", None), settings.pop("max_pixels", None)
        settings |= changes
        return files | {_IMAGES: settings}  # which older releases of transformers read

    def check_size(self) -> None:
        if self.size is not None and self.size % (edge := self._token_edge):
            raise InputError(f"--image-size must be a multiple of {edge} for {self.folders[0]}.")


def find_image_processor(name: str, config: Any, size: int | None = None) -> ImageProcessor | str:
    """The processor of a model or an adapter with this config, or why it is given no images."""
    if config.model_type in _CLASSES:
        found = ImageProcessor(tuple(dict.fromkeys((name, config.name_or_path))), config, size)
        found.check_size()
        return found
    if getattr(config, "vision_config", None) is None:
        reason = "it is a text-only model"
    else:
        reason = f"its architecture is {config.model_type}, and images need {', '.join(_CLASSES)}"
    if size is not None:
        raise InputError(f"--image-size does not apply to {name}: {reason}.")
    return reason


def copy_processor(model: str | Path, folder: Path) -> bool:
    """Returns whether the model has one."""
    try:
        files = _read(str(model))
    except InputError:
        return False
    _write(files, folder)
    return bool(files)


def _read(model: str) -> dict[str, dict[str, Any]]:
    try:
        paths = {file: find_file(model, file) for file in _FILES}
        return {file: json.loads(path.read_bytes()) for file, path in paths.items() if path}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the processor of {model} ({describe(error)}).") from None


def _write(files: dict[str, dict[str, Any]], folder: Path) -> None:
    """A processor would prefer a chat template of its own to that of training, so it gets none."""
    for file, settings in files.items():
        kept = {key: value for key, value in settings.items() if key != "chat_template"}
        (folder / file).write_text(json.dumps(kept, indent=2), encoding="utf-8")


def _image_settings(files: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    settings: dict[str, Any] | None = files.get(_WHOLE, {}).get("image_processor")
    return settings or files.get(_IMAGES)


@cache
def _warn_of_enlarging(tiles: int, edge: int) -> None:
    logging.getLogger("pentagym").warning(
        "This model's processor enlarges an image that fits one tile into %d. With --image-size "
        "%d, it would take one, and be about that many times faster.",
        tiles,
        edge,
    )
