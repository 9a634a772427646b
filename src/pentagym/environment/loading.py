"""Find the environment that an ENV address names."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pydantic

from pentagym.core.errors import InputError, PentagymError, did_you_mean, near_path, with_own_frames
from pentagym.environment.environment import Environment

if TYPE_CHECKING:
    from importlib.metadata import Distribution

ENTRY_POINTS = "pentagym.envs"
_BUNDLED = "pentagym.envs"

# Each module has `find(address)`, which returns what an environment file's `env` may hold.
SCHEMES = {
    "harbor": "pentagym.bridges.harbor",
    "inspect": "pentagym.bridges.inspect",
    "mix": "pentagym.environment.mixture",
    "nemo-gym": "pentagym.bridges.nemo_gym",
    "openenv": "pentagym.bridges.openenv",
    "reasoning-gym": "pentagym.bridges.reasoning_gym",
    "replay": "pentagym.replay.conversations.environment",
    "traces": "pentagym.replay.environment",
    "verifiers": "pentagym.bridges.verifiers",
}


@dataclass(frozen=True)
class Named:
    """A bundled or installed environment, none of whose code has been imported."""

    name: str
    package: str
    module: str
    attribute: str = "env"
    distribution: "Distribution | None" = None
    """None for a bundled one."""

    @property
    def full_name(self) -> str:
        return f"{self.package}/{self.name}"


def load_environment(address: str | Path, /, **arguments: Any) -> Environment:
    """Load a bundled or installed environment by name, `file.py[:name]`, or `SCHEME:ADDRESS`.

    In a file, the name defaults to `env`. It holds an Environment, or a function that makes one
    from `arguments`, which are converted to the types that it declares.
    """
    address = str(address)
    try:
        return _build(find(address), address, arguments)
    except PentagymError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {address}: {with_own_frames(error)}") from None


def bundled_names() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_BUNDLED).__path__)
    return [module.name.replace("_", "-") for module in modules if not module.name.startswith("_")]


def named_environments() -> list[Named]:
    from importlib.metadata import entry_points  # slow, and files have no need of it

    bundled = [Named(n, "pentagym", f"{_BUNDLED}.{n.replace('-', '_')}") for n in bundled_names()]
    installed = []
    for point in entry_points(group=ENTRY_POINTS):
        assert point.dist is not None
        # Not point.module: it raises for a malformed entry, which would break every other name.
        module, _, attribute = (part.strip() for part in point.value.split("[")[0].partition(":"))
        installed.append(Named(point.name, point.dist.name, module, attribute or "env", point.dist))
    return bundled + sorted(installed, key=lambda named: (named.name, named.package))


def find(address: str) -> Any:
    """What the address names: an Environment, or a function that makes one."""
    scheme, colon, rest = address.partition(":")
    if colon and scheme in SCHEMES:
        return importlib.import_module(SCHEMES[scheme]).find(rest)
    file, _, name = address.rpartition(":")
    if address.endswith(".py"):
        return _pick(import_file(Path(address)), address, None)
    if file.endswith(".py"):
        return _pick(import_file(Path(file)), file, name)
    if colon:
        hint = did_you_mean(scheme, SCHEMES) or f"The schemes are: {', '.join(SCHEMES)}."
        raise InputError(f"There is no scheme {scheme!r}. {hint}")
    named = _by_name(address)
    return attrgetter(named.attribute)(importlib.import_module(named.module))


def _by_name(address: str) -> Named:
    known = named_environments()
    found = [named for named in known if address in (named.name, named.full_name)]
    if len(found) == 1:
        return found[0]
    if found:
        # Letting one win would let an install or an upgrade change what a command measures.
        choices = " or ".join(named.full_name for named in found)
        raise InputError(f"{len(found)} environments are named {address!r}. Use {choices}.")
    raise InputError(f"There is no environment named {address!r}. {_name_hint(address, known)}")


def _name_hint(address: str, known: list[Named]) -> str:
    if Path(f"{address}.py").is_file():
        return f"Did you mean {address}.py?"
    if address in SCHEMES:
        return f"That is a scheme: write {address}:ADDRESS."
    if close := did_you_mean(address, (n.full_name if "/" in address else n.name for n in known)):
        return close
    if address and Path(address).is_dir():
        return "That is a folder: give a .py file in it, or install it with `pentagym add`."
    return "Give a .py file, or a name from `pentagym list`."


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. {near_path(path, '*.py')}".rstrip())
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
    wanted, members = name or "env", vars(module)
    if hasattr(module, wanted):
        return getattr(module, wanted)
    found = [key for key, value in members.items() if isinstance(value, Environment)]
    if name is None and len(found) == 1:
        return members[found[0]]
    functions = [key for key, value in members.items() if inspect.isfunction(value)]
    hint = did_you_mean(wanted, found + functions)
    if found:
        hint += f" Use {file}:NAME with one of: {', '.join(found)}."
    hint = hint.lstrip() or f"Add: {wanted} = pg.Environment(...)"
    raise InputError(f"{file} has no {wanted}. {hint}")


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
        problem = _misspelt(arguments, signature.parameters) or f"{error}."
        raise InputError(
            f"{address}: {problem} Its arguments (--arg NAME=VALUE): {takes}."
        ) from None
    return {
        name: _convert(address, signature.parameters.get(name), value)
        for name, value in arguments.items()
    }


def _misspelt(given: Iterable[str], known: Collection[str]) -> str:
    """Python would name the argument that is missing, and not the typo that stands for it."""
    for name in given:
        if name not in known and (close := did_you_mean(name, known)):
            return f"there is no argument {name!r}. {close}"
    return ""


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
        with suppress(pydantic.ValidationError):  # lists, and null
            return adapter.validate_json(value)
        raise InputError(
            f"{address}: {parameter.name}={value}: {error.errors()[0]['msg']}."
        ) from None
