import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_result_that_cannot_be_printed_is_one_line(evaluate):
    with Path("/dev/full").open("w") as full:
        done = evaluate(
            "--limit=1", start=lambda *a, **k: subprocess.run(*a, **k | {"stdout": full})
        )
    assert done.returncode == 1
    assert done.stderr.endswith("cannot be printed: No space left on device.\n")
    assert "Traceback" not in done.stderr
