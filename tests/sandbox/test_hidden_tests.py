import asyncio

import pytest

import pentagym as pg
from pentagym.core.errors import RewardFailure
from pentagym.sandbox.hidden_tests import run_hidden_tests


def test_an_argument_over_the_limit_is_named_as_the_tests_fault():
    tests = "from solution import size\ndef test_size(): assert size('x' * 2**23)\n"
    with pytest.raises(RewardFailure, match="over 8 MiB"):
        asyncio.run(run_hidden_tests(tests, {"solution.py": b"size = len"}, 20, pg.Sandbox))
