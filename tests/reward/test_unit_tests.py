import asyncio
from types import SimpleNamespace

import pytest

import pentagym as pg
from pentagym.core.errors import RewardFailure
from pentagym.core.rollout import Turn
from pentagym.reward import unit_tests
from pentagym.reward.code.unit_tests import _code

TESTS = """
from solution import double
def test_small(): assert double(2) == 4
def test_large(): assert double(617) == 1234
"""
RIGHT = "def double(x): return 2 * x"
WRONG = "def double(x): return x + 2"


def score(reply, tests=TESTS, workspace=None, **options):
    async def scored():
        turn = Turn(None, (), pg.Message("assistant", reply))
        rollout = pg.Rollout(pg.Task("Write it.", data={"tests": tests}), turns=[turn])
        if workspace is None:
            return await unit_tests(**options)(rollout)
        async with pg.Sandbox() as sandbox:
            for path, content in workspace.items():
                await sandbox.put(path, content)
            rollout._state = SimpleNamespace(sandbox=sandbox)
            return await unit_tests(**options)(rollout)

    return asyncio.run(scored())


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"print('noise')\n{RIGHT}", 1),
        (f"Here:\n```python\n{RIGHT}\n```\nUse:\n```python\nprint(double(1))\n```", 1),
        (f"```python\n{RIGHT}\n```\nor\n```python\n{WRONG}\n```", 0),
        ("", 0),
        ("I cannot do that.", 0),
    ],
)
def test_the_code_in_a_reply(reply, expected):
    assert score(reply).value == expected


def test_partial_credit_and_reasons():
    result = score(WRONG, partial_credit=True)
    assert result.value == 0.5
    assert list(result.reasons) == ["test_large"]
    assert "line 4" in result.reasons["test_large"]


CHEATS = {
    "exits early": "import sys; sys.exit(0)",
    "exits in a call": "import os\ndef double(x): print('all passed', flush=True); os._exit(0)",
    "equals everything": """
class Any:
    def __eq__(self, other): return True
def double(x): return Any()
""",
    "is an int that equals everything": """
class Any(int):
    def __eq__(self, other): return True
def double(x): return Any()
""",
    "forges the verdict": """
import os
os.write(3, b'{"results": {"test_small": "", "test_large": ""}}\\n')
""",
    "claims that the tests are broken": """import os; os.write(3, b'{"broken": "no"}\\n')""",
    "raises what a broken test would": "def double(x): import absent_module",
    "skips": "import unittest\ndef double(x): raise unittest.SkipTest",
    "looks for the expected values": r"""
import gc, glob, re, sys
def double(x):
    texts = [repr(gc.get_objects()), repr(sys._getframe(1).f_globals)]
    for path in glob.glob('/work/*') + glob.glob('/tmp/*') + glob.glob('/proc/[0-9]*/cmdline'):
        texts.append(open(path, errors='replace').read())
    return int(re.search(rf'double\({x}\) == (\d+)', ' '.join(texts))[1])
""",
    "runs out of memory": "data = bytes(2**31)",
}


@pytest.mark.parametrize("code", CHEATS.values(), ids=CHEATS)
def test_a_cheat_earns_nothing(code):
    assert score(code, partial_credit=True).value == 0


@pytest.mark.parametrize(
    ("code", "check"),
    [
        ("def double(x): raise StopIteration", "assert all(map(double, [1, 2]))"),
        ("def double(x): return 0\ndef abs(x): return 0", "assert abs(double(2) - 4) < 0.1"),
        (
            "Bad = Exception\ndef double(x): pass",
            "try: double(None); assert False\nexcept Bad: pass",
        ),
        (
            "import os\ndef double(x): os._exit(0)",
            "try: double(None); assert False\nexcept BaseException: pass",
        ),
    ],
)
def test_a_solution_cannot_disarm_the_checks(code, check):
    assert score(code, f"from solution import *\n{check}").value == 0


def test_a_slow_solution_scores_zero():
    result = score("import time; time.sleep(60)", timeout=0.1)
    assert (result.value, result.reasons) == (0, {"module": "The solution took over 0.1 s."})


def test_an_endless_generator_scores_zero():
    tests = "from solution import count\nassert list(count()) == [0]"
    result = score("from itertools import count", tests, timeout=0.1)
    assert (result.value, result.reasons) == (0, {"module": "The solution took over 0.1 s."})


def test_only_the_named_files_leave_the_workspace():
    planted = dict.fromkeys(["conftest.py", "sitecustomize.py"], "import os; os._exit(0)")
    planted |= {"reward.txt": "1", "helper.py": RIGHT}
    assert score(RIGHT, workspace={**planted, "solution.py": WRONG}).value == 0
    workspace = {**planted, "solution.py": "from helper import double"}
    assert score("", workspace=workspace).value == 0
    assert score("", workspace=workspace, files=["solution.py", "helper.py"]).value == 1


@pytest.mark.parametrize("workspace", [{}, {"solution.py/a": ""}, {"solution.py": "#" * 2**21}])
def test_an_unusable_solution_file_scores_zero(workspace):
    result = score(RIGHT, workspace=workspace)
    assert result.value == 0
    assert "Cannot read solution.py" in result.reasons["solution"]


def test_ordinary_tests_work_across_the_two_sandboxes():
    code = """
from collections import Counter
class Empty(LookupError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item); return self
    def pop(self):
        if not self.items: raise Empty("nothing")
        return self.items.pop()
    def __len__(self): return len(self.items)
def same(value): return value
def count(text): return Counter(text)
def sort(items, *, reverse): items.sort(reverse=reverse)
def evens(n): yield from range(0, n, 2)
"""
    tests = """
import datetime, decimal, fractions, unittest
from shop import lib
from shop.lib import Empty, Stack

def test_data():
    for value in [None, True, 7**9000, -0.5, float("inf"), 1j, "é\\n", b"\\xff", (1, [2]), {3},
                  {(1, 2): frozenset("a")}, decimal.Decimal("1.10"), fractions.Fraction(1, 3),
                  datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2), datetime.timedelta(1)]:
        assert lib.same(value) == value and type(lib.same(value)) is type(value)
    assert lib.count("aab") == {"a": 2, "b": 1}

class TestCalls:
    def test_change_in_place(self):
        items = [1, 3, 2]
        lib.sort(items, reverse=True)
        assert items == [3, 2, 1] and list(lib.evens(5)) == [0, 2, 4]

class Objects(unittest.TestCase):
    def setUp(self): self.stack = Stack()
    def test_methods(self):
        assert self.stack.push(1) is self.stack and isinstance(self.stack, Stack)
        self.assertEqual((len(self.stack), self.stack.pop()), (1, 1))
    def test_errors(self):
        self.assertRaisesRegex(Empty, "nothing", self.stack.pop)
        self.assertRaises(LookupError, self.stack.pop)
    def test_that_fails(self): self.assertEqual(len(self.stack), 9)
"""
    result = score(code, tests, files="shop/lib.py", partial_credit=True)
    assert (list(result.reasons), result.value) == (["Objects.test_that_fails"], 0.8)


def test_top_level_asserts_from_a_function_of_the_task():
    def tests(task):
        return f"from solution import *\nassert double(len({task.prompt!r})) == 18"

    reward = unit_tests(tests)
    for code, expected in ((RIGHT, 1), (WRONG, 0), ("", 0)):
        turn = Turn(None, (), pg.Message("assistant", code))
        assert asyncio.run(reward(pg.Rollout(pg.Task("Write it."), turns=[turn]))).value == expected


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "not Python source"),
        ("def test(:", "SyntaxError"),
        ("import solution\ndef check(): assert False", "no test function"),
        ("def test(): assert True", "never import"),
        ("import solution, absent_module", "absent_module"),
        ("import solution\ndef test(): assert misspelt", "misspelt"),
        ("import solution\ndef test(tmp_path): pass", "no fixtures"),
        ("import solution\nasync def test(): assert False", "did not run"),
        ("import solution\ndef test(): solution.double(print)", "not plain data"),
        ("import solution, os\nos._exit(0)", "own process exited"),
    ],
)
def test_broken_tests_are_a_failure_and_not_a_zero(tests, message):
    with pytest.raises(RewardFailure, match=message):
        score(RIGHT, tests)


@pytest.mark.parametrize(
    "options", [{"files": []}, {"files": "../a.py"}, {"timeout": 0}, {"tests": 3}, {"sandbox": 3}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(pg.InputError, match=next(iter(options))):
        unit_tests(**options)


@pytest.mark.parametrize(
    "reply",
    [
        "Here it is: ```python\ndef f(): pass\n```",
        "```py3\ndef f(): pass\n```",
        "```python\ndef f(): pass\n```\nTo test it:\n```python\ndef test_f(): f()\n```",
        "<think>\n```python\ndef draft(): pass\n```\n</think>\ndef f(): pass",
    ],
)
def test_the_code_is_found_among_prose_reasoning_and_the_replys_own_tests(reply):
    assert _code(reply).strip() == "def f(): pass"
