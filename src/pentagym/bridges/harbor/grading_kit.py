"""What goes in an exported task's tests/, so that the verifier gives our reward."""

import ast
import importlib.metadata
import inspect
import io
import json
import re
import shlex
import sys
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pentagym import loading
from pentagym.bridges.packaged import refuse_secrets
from pentagym.core.errors import InputError, RewardFailure
from pentagym.core.task import Task, write_prompt
from pentagym.environment import Environment

_PACKAGE = Path(loading.__file__).parent
_FOR_EXAMS = (
    "sandbox/**/*.py",
    *(f"core/{n}.py" for n in ("clock", "errors", "limits", "outages", "status", "defaults")),
)
_SCRIPT = b"#!/bin/sh\nexec python3 -I /tests/grader.py /tests /work /logs/verifier\n"
_UNIT_TESTS = "pentagym.reward.unit_tests"

Files = dict[str, bytes]


@dataclass(frozen=True)
class ExamKit:
    """For `pg.reward.unit_tests`, which takes only the standard library."""

    settings: dict[str, Any]
    shared: Files
    install = ""

    def image(self, workspace_image: str, default: str) -> str:
        return self.settings["sandbox"]()._image or default

    def job(self, task: Task) -> dict[str, Any]:
        module, settings = sys.modules[_UNIT_TESTS], self.settings
        try:
            source = module._source(settings["tests"], task)
        except RewardFailure as error:
            raise InputError(str(error)) from None
        exam = {"source": source, "paths": settings["paths"], "timeout": settings["timeout"]}
        more = {"partial": settings["partial_credit"], "max_bytes": module._MAX_FILE_BYTES}
        return {"exam": exam | more}


@dataclass(frozen=True)
class CodeKit:
    """For any other reward: Pentagym and the environment's code go into the verifier's image."""

    address: dict[str, Any]
    shared: Files
    install: str

    def image(self, workspace_image: str, default: str) -> str:
        return workspace_image

    def job(self, task: Task) -> dict[str, Any]:
        prompt = write_prompt(task)
        fields = {"prompt": prompt, "answer": task.answer, "id": task.id, "data": dict(task.data)}
        try:
            if json.loads(json.dumps(fields)) == fields:
                return self.address | {"task": fields}
        except (TypeError, ValueError):
            pass
        raise InputError(f"Task {task.id} holds a value that JSON would change, such as a tuple.")


Kit = ExamKit | CodeKit


def kit_for(env: Environment, address: str, arguments: dict[str, str]) -> Kit:
    shared = {"test.sh": _SCRIPT, "grader.py": Path(__file__).with_name("grader.py").read_bytes()}
    if inspect.isfunction(env.reward) and env.reward.__module__ == _UNIT_TESTS:
        settings = dict(inspect.getclosurevars(env.reward).nonlocals)
        return ExamKit(settings, shared | {"pentagym.zip": _zipped(_FOR_EXAMS)})
    refuse_secrets(address, arguments)
    shared["pentagym.zip"] = _zipped(["**/*.py", "bridges/compat.toml"])
    needs = {_name_in(line) for line in _requirements()}
    file, colon, name = (address, "", "") if address.endswith(".py") else address.rpartition(":")
    if file.endswith(".py"):
        code = _local_modules(Path(file).resolve())
        shared |= {f"code/{path}": content for path, content in code.items()}
        needs |= _packages_used(code)
        where = {"file": f"{Path(file).resolve().name}{colon}{name}"}
    else:
        installed = loading.by_name(address).distribution
        needs |= {installed.name} if installed else set()
        where = {"name": address}
    pins = sorted(f"{package}=={importlib.metadata.version(package)}" for package in needs)
    # Debian's Python refuses pip without this. Older pips have no such flag, but ignore a variable.
    install = (
        f"PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir {shlex.join(pins)}"
    )
    return CodeKit(where | {"arguments": arguments}, shared, install)


def _requirements() -> list[str]:
    """Less the extras and those for some platforms only, which it can do without."""
    return [line for line in importlib.metadata.requires("pentagym") or () if ";" not in line]


def _name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _zipped(patterns: Iterable[str]) -> bytes:
    """With fixed dates, so that the same environment gives the same files."""
    stream = io.BytesIO()
    paths = sorted({path for pattern in patterns for path in _PACKAGE.glob(pattern)})
    files = {"__init__.py": b""} | {
        p.relative_to(_PACKAGE).as_posix(): p.read_bytes() for p in paths
    }
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(f"pentagym/{name}"), content, zipfile.ZIP_DEFLATED)
    return stream.getvalue()


def _local_modules(file: Path) -> Files:
    """The file, and the modules and packages beside it that it imports, directly or not."""
    found: Files = {}
    pending = [file]
    while pending:
        path = pending.pop()
        if (name := path.relative_to(file.parent).as_posix()) not in found:
            found[name] = path.read_bytes()
            for module in _imported(found[name]):
                pending += file.parent.glob(f"{module}.py")
                pending += (file.parent / module).rglob("*.py") if module != "pentagym" else ()
    return found


def _packages_used(code: Files) -> set[str]:
    own = {name.partition("/")[0].removesuffix(".py") for name in code}
    modules = {module for source in code.values() for module in _imported(source)}
    outside = modules - own - sys.stdlib_module_names - {"pentagym"}
    providers = importlib.metadata.packages_distributions() if outside else {}  # it is slow
    return {package for module in outside for package in providers.get(module, ())}


def _imported(source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
