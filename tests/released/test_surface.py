"""The names and flags that the user docs show must be there in every later release.

surface.txt has a line for each. Defaults are left out, as they may be tuned. A line is changed or
removed only with an upgrade step in CHANGELOG.md. `python tests/released/test_surface.py` prints
today's lines.
"""

import dataclasses
import importlib
import inspect
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Literal, Unpack, get_args, get_origin, get_type_hints

import typer

import pentagym
from pentagym import cli
from pentagym.core.status import Status
from pentagym.environment.loading import ENTRY_POINTS, SCHEMES, bundled_names, find

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
SOURCE = Path(pentagym.__file__).parent
REFERENCE = ROOT / "docs" / "python.md"
# Each is only read: nothing is opened until the function that it gives is called.
ADDRESSES = {"harbor": "tasks", "traces": "run", "verifiers": "package"}
ADDRESSES |= dict.fromkeys(["nemo-gym", "openenv"], "http://127.0.0.1:8000")
MODULES = ["", "tasks", "harness", "rollout", "reward", "trainer"]
MODULES += ["bridges.trl", "bridges.unsloth", "bridges.verl"]
# For the commands that have no public function: the package and function that give their `--json`.
PRINTED = {
    "list": ("hub", "search"),
    "new": ("hub", "scaffold"),
    "add": ("hub", "install"),
    "compat": ("bridges/compat", "report"),
    "survey": ("analysis", "survey"),
}


def module(name):
    return importlib.import_module(f"pentagym.{name}".rstrip("."))


@cache
def sources():
    files = sorted(SOURCE.rglob("*.py"))
    return {file.relative_to(SOURCE).as_posix(): file.read_text("utf-8") for file in files}


def defined(pattern, under=""):
    """The top-level definitions with such a name, in whichever modules they are today."""
    for path, text in sources().items():
        found = re.search(rf"^(?:class |def )?({pattern})(?:[(:]| =)", text, re.MULTILINE)
        if found and path.startswith(under):
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            yield getattr(module(name), found[1])


def documented_members(section=""):
    text = REFERENCE.read_text().partition("## Members")[2]
    text = text.partition(section)[2].partition("\n### ")[0] if section else text
    rows = re.findall(r"^\| `(\w+)` \| ([^|]*)\|", text, re.MULTILINE)
    return {name: re.findall(r"`(\w+)`", members) for name, members in rows}


def parameters(owner, function):
    """`name=` may be left out. Keywords that come from a settings record count as its own.

    For that, give the function a `__signature__`, or annotate `**settings: Unpack[Record]`.
    """
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(listed, 1):
        shown = each.name + "=" * (each.default is not each.empty)
        if each.kind is each.VAR_KEYWORD:
            yield from (f"{owner}({keyword})" for keyword in unpacked(function, each))
        else:
            yield (
                f"{owner}({shown})"
                if each.kind is each.KEYWORD_ONLY
                else f"{owner}({place}: {shown})"
            )


def unpacked(function, parameter):
    kind = parameter.annotation
    kind = eval(kind, inspect.unwrap(function).__globals__) if isinstance(kind, str) else kind
    if get_origin(kind) is not Unpack:
        return ["**"]
    (record,) = get_args(kind)
    required = getattr(record, "__required_keys__", ())
    return [name + "=" * (name not in required) for name in get_type_hints(record)]


def has_member(kind, name):
    bases = [base for base in kind.__mro__ if base.__module__.startswith("pentagym")]
    if hasattr(kind, name) or any(name in inspect.get_annotations(base) for base in bases):
        return True
    return any(re.search(rf"self\.{name}\b[^=\n]*=", inspect.getsource(base)) for base in bases)


def internal_class(name, members):
    """One that users are given but do not import. Unrelated classes may have the same name."""
    fitting = (kind for kind in defined(name) if all(has_member(kind, m) for m in members))
    kind = next(fitting, None)
    assert kind is not None, f"No class {name} has all of {members}"
    return kind


def python_surface():
    made, members = documented_members("Classes that you make"), documented_members()
    classes, seen = set(), set()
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
    exported = {name for name, _ in classes}
    assert exported <= set(members), "docs/python.md leaves out a class"
    classes |= {(name, internal_class(name, members[name])) for name in members.keys() - exported}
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
            yield f"$ {name} {word}{' (required)' * param.required}"
            yield from (f"$ {name} {param.opts[0]} {each}" for each in choices(param))
            yield from (f"$ {name} {other}" for other in param.opts[1:])
    yield from (f"$ {flag}" for param in group.params for flag in param.opts)
    yield from (f"$ serve --protocol {name}" for name in next(defined("PROTOCOLS", "bridges")))
    yield from (f"$ train --log {name}" for name in next(defined("_?OPENERS", "trainer")))


def choices(param):
    kind = param.type_descriptor.annotation
    return get_args(kind) if get_origin(kind) is Literal else ()


def json_keys():
    def keys(path, kind):
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            yield f"{path}.{field.name}"
            if get_origin(field.type) is list:
                yield from keys(f"{path}.{field.name}[]", *get_args(field.type))

    for command, (package, name) in PRINTED.items():
        for function in defined(name, package):
            yield from keys(f"$ {command} --json ", inspect.signature(function).return_annotation)


def names_as_text():
    yield from (f"status {status}" for status in Status)
    yield from (f"algorithm {name}" for name in next(defined("PRESETS", "trainer")))
    yield from (f"scheme {name}" for name in SCHEMES)
    yield from (f"environment {name}" for name in bundled_names())
    yield f"entry points {ENTRY_POINTS}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"] if name != "dev")
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    source = "".join(sources().values())
    documented, used = (set(re.findall(r"\bPENTAGYM_\w+", text)) for text in (manual, source))
    yield from (f"variable {name}" for name in documented & used)


def address_arguments():
    makers = {name: find(name) for name in bundled_names()}
    makers |= {f"{name}:": find(f"{name}:{example}") for name, example in ADDRESSES.items()}
    # Its `find` needs the package.
    makers["reasoning-gym:"] = next(defined("_?environment", "bridges/reasoning_gym"))
    for name, make in makers.items():
        for each in inspect.signature(make).parameters.values() if callable(make) else ():
            if each.default is not each.empty:
                yield f"{name} --arg {each.name}"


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


def test_keywords_may_come_from_a_settings_record():
    @dataclasses.dataclass
    class Record:
        lr: float = 0.1

    def spelt_out(env, *, lr=1.0): ...
    def from_record(env, **settings: Unpack[Record]): ...

    assert (
        [*parameters("f", from_record)] == [*parameters("f", spelt_out)] == ["f(1: env)", "f(lr=)"]
    )


if __name__ == "__main__":
    print(*surface(), sep="\n")
