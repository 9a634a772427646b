"""Programs written against a release must work with every later one.

surface.txt has a line for each thing that they may use. Lines are added, and never changed or
removed. `python tests/released/test_surface.py` prints today's.
"""

import dataclasses
import importlib
import inspect
import re
import tomllib
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

from pentagym import cli
from pentagym.bridges.serving import PROTOCOLS
from pentagym.core.status import Status
from pentagym.environment.loading import _SCHEMES, ENTRY_POINTS, _find, bundled_names
from pentagym.trainer.algorithms import PRESETS
from pentagym.trainer.tracking.trackers import _OPENERS

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs" / "python.md"
# Each is only read: nothing is opened until the function that it gives is called.
ADDRESSES = {"harbor": "tasks", "traces": "run", "verifiers": "package"}
ADDRESSES |= dict.fromkeys(["nemo-gym", "openenv"], "http://127.0.0.1:8000")
MODULES = ["", "tasks", "harness", "rollout", "reward", "trainer"]
MODULES += ["bridges.trl", "bridges.unsloth", "bridges.verl"]
# Where the classes are that users are given but do not import. These modules may move.
HOMES = {
    "TaskSource": "tasks.source",
    "Link": "harness.agents.link",
    "Turn": "core.rollout",
    "Usage": "core.rollout",
    "Outcome": "harness.agents.command",
    "Result": "sandbox.box",
    "RescoreSummary": "analysis.rescore",
    "DistillResult": "distill.pipeline",
    "PlanResult": "distill.pipeline",
    "ImportResult": "traces.importer",
    "Report": "analysis.check.report",
    "Finding": "analysis.check.report",
    "Comparison": "analysis.compare.results",
    "Verdict": "analysis.compare.results",
    "ExportResult": "analysis.export",
    "ExportedModel": "trainer.export.model",
    "Packaged": "bridges.packaged",
}
# What gives the `--json` of the commands that have no public function.
PRINTED = {
    "list": ("hub.catalog", "search"),
    "new": ("hub.scaffold", "scaffold"),
    "add": ("hub.add", "install"),
    "compat": ("bridges.compatibility", "report"),
    "survey": ("analysis.survey", "survey"),
}


def module(name):
    return importlib.import_module(f"pentagym.{name}".rstrip("."))


def documented_members(section=""):
    text = REFERENCE.read_text().partition("## Members")[2]
    text = text.partition(section)[2].partition("\n### ")[0] if section else text
    rows = re.findall(r"^\| `(\w+)` \| ([^|]*)\|", text, re.MULTILINE)
    return {name: re.findall(r"`(\w+)`", members) for name, members in rows}


def parameters(owner, function):
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(listed, 1):
        default = each.default
        shown = each.replace(annotation=each.empty, default=each.empty)
        if default is not each.empty:
            shown = f"{each.name}={default.__name__ if callable(default) else repr(default)}"
        positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        yield f"{owner}({place}: {shown})" if positional else f"{owner}({shown})"


def has_member(kind, name):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    assigned = re.search(rf"self\.{name}\b[^=\n]*=", inspect.getsource(kind))
    return hasattr(kind, name) or name in [field.name for field in fields] or bool(assigned)


def python_surface():
    classes = {(name, getattr(module(home), name)) for name, home in HOMES.items()}
    made, members, seen = documented_members("Classes that you make"), documented_members(), set()
    for path in MODULES:
        for name in module(path).__all__:
            value, full = getattr(module(path), name), f"{module(path).__name__}.{name}"
            yield full
            if inspect.isclass(value):
                classes.add((name, value))
            constructed = name in made and not issubclass(value, Exception)
            if value not in seen and (constructed or inspect.isfunction(value)):
                yield from parameters(full, value)
            seen.add(value)
    assert {name for name, _ in classes} == set(members), "docs/python.md lists other classes"
    for name, kind in classes:
        for member in members[name]:
            assert has_member(kind, member), f"{name} has no {member}"
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(kind, member, None)) and member[0] != "_":
                yield from parameters(f"{name}.{member}", method)


def command_line():
    group = typer.main.get_command(cli.app)
    for name in group.commands:
        for place, param in enumerate(group.get_command(None, name).params, 1):
            if param.param_type_name == "argument":
                word = f"{place}: {param.name}{'...' if param.nargs < 0 else ''}"
            else:
                word = param.opts[0] + ("" if param.is_flag else " VALUE") + "..." * param.multiple
            default = "" if param.default is None or param.is_flag else f" = {param.default}"
            yield f"$ {name} {word}{' (required)' if param.required else default}"
            yield from (f"$ {name} {param.opts[0]} {each}" for each in choices(param))
            yield from (f"$ {name} {other}" for other in param.opts[1:])
    yield from (f"$ {flag}" for param in group.params for flag in param.opts)
    yield from (f"$ serve --protocol {name}" for name in PROTOCOLS)
    yield from (f"$ train --log {name}" for name in _OPENERS)


def choices(param):
    kind = param.type_descriptor.annotation
    return get_args(kind) if get_origin(kind) is Literal else ()


def json_keys():
    def keys(path, kind):
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            yield f"{path}.{field.name}"
            if get_origin(field.type) is list:
                yield from keys(f"{path}.{field.name}[]", *get_args(field.type))

    for command, (home, name) in PRINTED.items():
        result = inspect.signature(getattr(module(home), name)).return_annotation
        yield from keys(f"$ {command} --json ", result)


def names_as_text():
    yield from (f"status {status}" for status in Status)
    yield from (f"algorithm {name}" for name in PRESETS)
    yield from (f"scheme {name}" for name in _SCHEMES)
    yield from (f"environment {name}" for name in bundled_names())
    yield f"entry points {ENTRY_POINTS}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"] if name != "dev")
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    documented, used = (set(re.findall(r"\bPENTAGYM_\w+", text)) for text in (manual, source))
    yield from (f"variable {name}" for name in documented & used)


def address_arguments():
    makers = {name: _find(name) for name in bundled_names()}
    makers |= {f"{name}:": _find(f"{name}:{example}") for name, example in ADDRESSES.items()}
    makers["reasoning-gym:"] = module("bridges.reasoning_gym")._environment
    for name, make in makers.items():
        for each in inspect.signature(make).parameters.values() if callable(make) else ():
            if each.default is not each.empty:
                prose = " " in str(each.default)  # a prompt's wording may improve
                yield f"{name} --arg {each.name}" + ("" if prose else f" = {each.default!r}")


def called_by_exports():
    """Packages that were exported for verifiers start this module, and call these."""
    service = module("bridges.verifiers.hosting").Service
    for method in ("__init__", "ready", "run"):
        yield f"exported Service.{method}"
        yield from parameters(f"exported Service.{method}", getattr(service, method))


def surface():
    parts = python_surface, command_line, names_as_text, address_arguments, called_by_exports
    return sorted({line for part in (*parts, json_keys) for line in part()})


def test_all_that_was_released_is_still_there_and_nothing_is_public_by_accident():
    pinned, now = set(PINNED.read_text().splitlines()), set(surface())
    assert sorted(pinned - now) == [], "Users' programs depend on these."
    assert sorted(now - pinned) == [], "If these are to be kept for good, add them to surface.txt."


if __name__ == "__main__":
    print(*surface(), sep="\n")
