import signal
from functools import partial

ENV = """
import asyncio, os, signal
import pentagym as pg

async def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    sum(range(100))  # the handler runs here, in a task that nothing awaits

async def harness(episode):
    asyncio.create_task(terminate())
    await asyncio.sleep(60)

env = pg.Environment([{"prompt": "Go."}], harness=harness, reward=lambda rollout: 1.0)
"""


def test_sigterm_is_one_line_in_a_shell_scripts_background_job(evaluate, tmp_path):
    (tmp_path / "project/env.py").write_text(ENV)
    done = evaluate(preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_IGN))
    assert (done.returncode, len(done.stderr.splitlines())) == (130, 1), done.stderr
