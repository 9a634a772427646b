"""Find the environment that an ENV address names."""

import difflib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic

from pentagym.core.errors import InputError, PentagymError
from pentagym.core.tracebacks import with_own_frames
from pentagym.environment import Environment

_BUNDLED = "pentagym.envs"


def load_environment(address: str | Path, /, **arguments: Any) -> Environment:
    """Load a bundled environment by name, or `file.py[:name]`.

    The name defaults to `env`. It holds an Environment, or a function that makes one from
    `arguments`, which are converted to the types that it declares.
    """
    address = str(address)
    try:
        return _build(_find(address), address, arguments)
    except PentagymError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {address}: {with_own_frames(error)}") from None


def bundled_names() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_BUNDLED).__path__)
    return [module.name.replace("_", "-") for module in modules if not module.name.startswith("_")]


def _find(address: str) -> Any:
    file, _, name = address.rpartition(":")
    if address.endswith(".py"):
        return _pick(_import_file(Path(address)), address, None)
    if file.endswith(".py"):
        return _pick(_import_file(Path(file)), file, name)
    names = bundled_names()
    if address in names:
        return importlib.import_module(f"{_BUNDLED}.{address.replace('-', '_')}").env
    close = difflib.get_close_matches(address, names, 1)
    hint = (
        f"Did you mean {close[0]}?" if close else f"Give a .py file, or one of: {', '.join(names)}."
    )
    raise InputError(f"There is no environment named {address!r}. {hint}")


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    # A name of its own, so that a file called math.py does not replace the real module.
    name = f"pentagym_env_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    # Compiled afresh: cached bytecode misses an edit made within a second of the last run.
    exec(compile(path.read_bytes(), path.resolve(), "exec"), vars(module))
    return module


def _pick(module: ModuleType, file: str, name: str | None) -> Any:
    if hasattr(module, name or "env"):
        return getattr(module, name or "env")
    found = [key for key, value in vars(module).items() if isinstance(value, Environment)]
    if name is None and len(found) == 1:
        return getattr(module, found[0])
    if found:
        raise InputError(
            f"{file} has no {name or 'env'}. Use {file}:NAME with one of: {', '.join(found)}."
        )
    raise InputError(f"{file} has no {name or 'env'}. Add: {name or 'env'} = pg.Environment(...)")


def _build(found: Any, address: str, arguments: Mapping[str, Any]) -> Environment:
    if callable(found):
        found = found(**_converted(found, address, arguments))
    elif arguments:
        raise InputError(f"{address} takes no arguments, but was given {', '.join(arguments)}.")
    if not isinstance(found, Environment):
        raise InputError(f"{address} gives a {type(found).__name__}, not an Environment.")
    return found


def _converted(function: Any, address: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function, eval_str=True)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise InputError(
            f"{address}: {error}. Its arguments (--arg NAME=VALUE): {takes}."
        ) from None
    return {
        name: _convert(address, signature.parameters.get(name), value)
        for name, value in arguments.items()
    }


def _convert(address: str, parameter: inspect.Parameter | None, value: Any) -> Any:
    if parameter is None or not isinstance(value, str):
        return value
    kind = parameter.annotation
    if kind is parameter.empty:
        kind = type(parameter.default) if isinstance(parameter.default, int | float) else str
    adapter = pydantic.TypeAdapter(kind, config={"arbitrary_types_allowed": True})
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        raise InputError(
            f"{address}: {parameter.name}={value}: {error.errors()[0]['msg']}."
        ) from None
