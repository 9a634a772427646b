"""Pickle users' code and tasks for workers that do not have their files."""

import functools
import io
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pentagym.core.errors import InputError, describe, require

_ENV_MODULE = "pentagym_env_"
_CACHED = type(functools.cache(len))


class Packer:
    """Code from the user's folders goes by value. Installed packages go by name."""

    def __init__(self) -> None:
        self._cloudpickle = require("ray", "ray").cloudpickle
        loaded = {name: m for name, m in list(sys.modules.items()) if "." not in name and _file(m)}
        roots = {name: m for name, m in loaded.items() if name.startswith(_ENV_MODULE)}
        starts = [*roots.values(), *([loaded["__main__"]] if "__main__" in loaded else [])]
        folders = {Path.cwd().resolve(), *map(_folder, starts)}
        self.env_folders = [str(_folder(module)) for module in roots.values()]
        self._modules = {
            name: module
            for name, module in loaded.items()
            if _folder(module) in folders and name != "pentagym" and name == module.__name__
        }

    def pack(self, value: Any, what: str) -> bytes:
        """`what` names the value in the InputError for one that cannot be pickled."""
        cloudpickle, stream = self._cloudpickle, io.BytesIO()
        registered = cloudpickle.cloudpickle.list_registry_pickle_by_value()
        modules = [module for name, module in self._modules.items() if name not in registered]
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            self._pickler(stream).dump(value)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{what} cannot be sent to Ray's workers ({describe(error)}). Make locks, "
                "connections and open files in the function that uses them, or in one that is "
                "marked @functools.cache."
            ) from None
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return stream.getvalue()

    @functools.cached_property
    def _pickler(self) -> Any:
        own = {*self._modules, "__main__"}

        class Pickler(self._cloudpickle.CloudPickler):  # type: ignore[misc, name-defined]
            def reducer_override(self, value: Any) -> Any:
                if type(value).__module__.startswith("pentagym.models.local."):
                    raise InputError(
                        "A local model cannot be sent to Ray's workers. Serve it at an "
                        "OpenAI-compatible endpoint, and use --base-url."
                    )
                # These pickle by name, even from a module that goes by value.
                if isinstance(value, _CACHED) and value.__module__.partition(".")[0] in own:
                    return _cached, (value.__wrapped__, value.cache_parameters())
                return super().reducer_override(value)

        return Pickler


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _file(module: object) -> str | None:
    """Read from the dictionary, since lazy modules import things when asked for an attribute."""
    found = vars(module) if isinstance(module, ModuleType) else {}
    # A package without an __init__.py has only a path.
    packages = (f"{path}/__init__.py" for path in found.get("__path__") or ())
    file = found.get("__file__") or next(packages, None)
    return file if isinstance(file, str) and file.endswith(".py") else None


def _folder(module: ModuleType) -> Path:
    """The folder that the module is imported from."""
    file = Path(_file(module) or "").resolve()
    return file.parents[file.name == "__init__.py"]
