"""Runs the tests, in a sandbox that none of the solution's code ever enters."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CoroutineType, FunctionType, GeneratorType, ModuleType
from typing import Any

from pentagym.sandbox.inside.remote import Solution
from pentagym.sandbox.inside.values import Channel

_FILE = "<tests>"


class Broken(BaseException):
    """The tests themselves are wrong, whatever the solution does."""


class Importer:
    """Gives `import solution` a module whose attributes come from the other sandbox."""

    def __init__(self, solution: Solution, modules: list[str], tests: ModuleType) -> None:
        self._solution = solution
        self._modules = modules
        self._tests = tests

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_package = any(module.startswith(f"{name}.") for module in self._modules)
        if not is_package and name not in self._modules:
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        theirs = self._solution.do("import", module.__name__)

        def attribute(name: str) -> Any:
            if name == "__all__":
                # `import *` must not replace what the tests check with, such as `sorted`.
                taken = {*vars(builtins), *vars(self._tests), *sys.modules}
                names = self._solution.do("names", theirs)
                return [n for n in names if n not in taken and not n.startswith(("_", "test"))]
            if name.startswith("__"):
                raise AttributeError(name)
            return self._solution.do("getattr", theirs, name)

        vars(module)["__getattr__"] = attribute


class Suite:
    def __init__(self, source: str, modules: list[str], solution: Solution) -> None:
        self._source = source
        self._modules = modules
        self._solution = solution
        self._tests = sys.modules["hidden_tests"] = ModuleType("hidden_tests")
        try:
            self._code = compile(source, _FILE, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise Broken(f"{type(error).__name__}: {error}") from None
        self._nodes = list(ast.walk(ast.parse(source)))
        sys.meta_path.insert(0, Importer(solution, modules, self._tests))

    def run(self) -> dict[str, str]:
        """Why each test failed, by name. The text is empty for one that passed."""
        if failure := self._attempt(lambda: exec(self._code, vars(self._tests))):
            return {"module": failure}
        results = {name: self._attempt(test) for name, test in self._collect().items()}
        if not results and not self._asserts_when_loaded():
            raise Broken("There is no test function, TestCase or top-level assert.")
        if not self._solution.used:
            raise Broken(f"They never import the solution ({', '.join(self._modules)}).")
        return results or {"module": ""}

    def _collect(self) -> dict[str, Callable[[], Any]]:
        found: dict[str, Callable[[], Any]] = {}
        for name, item in list(vars(self._tests).items()):
            if type(item) is FunctionType and name.startswith("test"):
                if item.__code__.co_argcount > len(item.__defaults__ or ()):
                    raise Broken(f"{name} takes arguments, but there are no fixtures.")
                found[name] = item
            elif type(item) is type and item.__module__ == self._tests.__name__:
                found.update(_methods(item))
        return found

    def _asserts_when_loaded(self) -> bool:
        """Counts asserts in a helper, such as `check(candidate)`, if something is called."""
        statements = ast.parse(self._source).body
        inert = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
        acts = any(
            not isinstance(node, (*inert, ast.Assign)) and "__main__" not in ast.dump(node)
            for node in statements
        )
        return acts and any(isinstance(node, ast.Assert) for node in self._nodes)

    def _attempt(self, test: Callable[[], Any]) -> str:
        failure = ""
        try:
            if type(test()) in (CoroutineType, GeneratorType):
                raise Broken("A test is async or a generator, so its body did not run.")
        except Broken:
            raise
        except BaseException as error:
            failure = self._describe(error)
            if self._is_bug_in_tests(error):
                raise Broken(failure) from None
        if self._solution.misuse:
            raise Broken(self._solution.misuse)
        return self._solution.stopped or failure

    def _is_bug_in_tests(self, error: BaseException) -> bool:
        if not self._solution.used:
            return not self._solution.misuse
        if vars(error).get("from_solution"):
            return False
        if type(error).__name__ == "SkipTest":  # neither a pass nor a fail
            return True
        if isinstance(error, ImportError):
            return not any(f"{module}.".startswith(f"{error.name}.") for module in self._modules)
        return type(error) is NameError and self._never_defined(str(error))

    def _never_defined(self, message: str) -> bool:
        name = message.partition("'")[2].partition("'")[0]
        stored = (n for n in self._nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
        imported = (n.asname or n.name for n in self._nodes if isinstance(n, ast.alias))
        return not {name, "*"} & {*(n.id for n in stored), *imported}

    def _describe(self, error: BaseException) -> str:
        trace, where = error.__traceback__, ""
        while trace is not None:
            if trace.tb_frame.f_code.co_filename == _FILE:
                text = self._source.splitlines()[trace.tb_lineno - 1].strip()
                where = f" (line {trace.tb_lineno}: {text:.200})"
            trace = trace.tb_next
        # Any other argument may be the solution's, and run its code when shown.
        message = " ".join(part for part in error.args if type(part) is str)
        return f"{type(error).__name__:.80}: {message:.300}".removesuffix(": ") + where


def _methods(kind: Any) -> dict[str, Callable[[], Any]]:
    names = [name for name in dir(kind) if name.startswith("test")]
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(kind, unittest.TestCase):
        return {f"{kind.__name__}.{n}": unittest.TestSuite([kind(n)]).debug for n in names}
    if kind.__name__.startswith("Test"):
        return {f"{kind.__name__}.{n}": getattr(kind(), n) for n in names}
    return {}


def main(source: str, modules: list[str]) -> None:
    channel = Channel()
    try:
        channel.exchange({"results": Suite(source, modules, Solution(channel)).run()})
    except Broken as error:
        channel.exchange({"broken": str(error)})
