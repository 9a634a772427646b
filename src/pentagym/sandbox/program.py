"""Send Python modules to an interpreter in a sandbox, where Pentagym is not installed."""

import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_LOAD = """\
for name, source in {modules!r}:
    module = sys.modules[name] = type(sys)(name)
    exec(source, vars(module))
module.main(*{arguments!r})
"""


@dataclass(frozen=True, slots=True)
class Program:
    source: bytes
    """To be written to the interpreter's standard input."""

    @property
    def flags(self) -> list[str]:
        return ["-I", "-c", f"import sys; exec(sys.stdin.buffer.read({len(self.source)}))"]

    def command(self, *options: str) -> str:
        """A command line that turns a sandbox's shell into the interpreter."""
        return shlex.join(["exec", "python3", *options, *self.flags])


def program(modules: list[str], *arguments: object) -> Program:
    """Loads these modules of `inside` in order, and calls the last one's `main`."""
    sources = [(f"pentagym.sandbox.inside.{name}", _source(name)) for name in modules]
    return Program(_LOAD.format(modules=sources, arguments=arguments).encode())


@cache
def _source(name: str) -> str:
    return (Path(__file__).parent / "inside" / f"{name}.py").read_text(encoding="utf-8")
