"""A stored run goes on with the tool format that it began with."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from pentagym.models.templates.renderer import Renderer
from pentagym.models.templates.trained import mark_as_plain
from pentagym.runs.index import RUN_FILE, read_run


@runtime_checkable
class _Rendered(Protocol):
    renderer: Renderer

    def describe(self) -> dict[str, str]: ...


def keep_tool_format(model: object, out: str | Path | None) -> dict[str, str]:
    """Call it before the renderer of a model or a back end is used. The result is for `run.json`.

    Gives `model` the plain format if the run in `out` began with that.
    """
    if not isinstance(model, _Rendered) or not model.renderer.traits.was_plain:
        return {}
    renderer = model.renderer
    if out and ((folder := Path(out).expanduser()) / RUN_FILE).is_file():
        earlier, now = read_run(folder).settings, model.describe()
        same = any(earlier.get(key) == now[key] for key in now.keys() & {"model", "model_weights"})
        if same and "tool_format" not in earlier:
            mark_as_plain(renderer.tokenizer)
            model.renderer = Renderer(renderer.tokenizer, renderer.eos_ids, renderer.images)
            return {}
    return {"tool_format": renderer.traits.tool_format or "unreadable"}
