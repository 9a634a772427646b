"""Import verifiers, which takes seconds, as quickly as can be, and serve a package on it."""

import gc
import importlib
import sys
import types
from typing import Any

from ...pipes import serve

_SCHEMAS = "agents.function_schema"


def main() -> None:
    serve(_service)


def _service(api: str, **settings: Any) -> Any:
    # Early releases import all of openai-agents, half of their time, for one function.
    stand_in: Any = types.ModuleType(_SCHEMAS)
    stand_in.function_schema = _function_schema
    sys.modules[_SCHEMAS] = stand_in
    gc.disable()
    try:
        module = importlib.import_module(f".{api}", __package__)
    finally:
        del sys.modules[_SCHEMAS]
        gc.freeze()
        gc.enable()
    return module.Service(**settings)


def _function_schema(*given: Any, **named: Any) -> Any:
    return importlib.import_module(_SCHEMAS).function_schema(*given, **named)
