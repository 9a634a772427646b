"""The model that was evaluated last, which the next stage often needs again."""

import ctypes
import gc
import platform
from dataclasses import dataclass

from pentagym.core import defaults
from pentagym.core.settings import SftSettings
from pentagym.models.protocols import ChatModel
from pentagym.models.templates.renderer import Renderer
from pentagym.models.token_model import TokenModel
from pentagym.rollout.evaluate import open_with_progress


@dataclass
class LoadedModel:
    """Holds one model at most. Evaluation closes it, which frees only its KV cache."""

    name: str | None = None
    _model: TokenModel | None = None
    _renderer: Renderer | None = None

    def open(self, name: str, settings: SftSettings) -> ChatModel:
        # Resuming an earlier release's evaluation gives the model that release's renderer.
        if name == self.name and self._model and self._model.renderer is self._renderer:
            _release_memory()
            return self._model
        self.release()
        rendering = settings.template_args, settings.image_size
        model = open_with_progress(
            name, None, None, defaults.CALL_TIMEOUT, "chat", None, *rendering
        )
        if isinstance(model, TokenModel):
            self.name, self._model, self._renderer = name, model, model.renderer
        return model

    def release(self) -> None:
        self.name = self._model = self._renderer = None
        _release_memory()


def _release_memory() -> None:
    """glibc keeps what a stage has freed, in fragments too small for the next one's tensors."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
