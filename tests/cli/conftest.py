"""The design's one-file environment, and a real server with a model that can solve it."""

import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

ENV = '''
import pentagym as pg

def add(a: int, b: int) -> int:
    """Add two integers."""
    print("a tool that prints")
    return a + b

def correct(rollout: pg.Rollout) -> float:
    return float(rollout.reply.strip() == rollout.task.answer)

env = pg.Environment(tasks="tasks.jsonl", harness=pg.ToolLoop([add]), reward=correct)
'''


class Adder(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.add(self.headers["Authorization"])
        self.server.on_request()
        if request["model"] == "missing":
            return self.reply(404, {"error": {"message": "The model `missing` does not exist."}})
        last = request["messages"][-1]
        message = {"role": "assistant", "content": last["content"]}
        if last["role"] == "user" and (terms := re.findall(r"\d+", last["content"])):
            arguments = json.dumps(dict(zip("ab", map(int, terms), strict=True)))
            function = {"name": "add", "arguments": arguments}
            message = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
        usage = {"prompt_tokens": 50, "completion_tokens": 10}
        choice = {"message": message, "finish_reason": "stop"}
        return self.reply(200, {"choices": [choice], "usage": usage})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def on_request(self):
        pass

    def handle_error(self, *_):  # clients are killed on purpose
        pass


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Adder) as server:
        server.keys = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pentagym(tmp_path):
    """Runs the command in a folder that has `project/env.py`."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project/env.py").write_text(ENV)
    rows = [{"id": f"t{n}", "prompt": f"Add {n} and 2.", "answer": n + 2} for n in range(60)]
    (tmp_path / "project/tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*words, start=subprocess.run, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return start([sys.executable, "-m", "pentagym", *words], cwd=tmp_path, **pipes, **options)

    return run


@pytest.fixture
def evaluate(pentagym, server):
    url = f"http://127.0.0.1:{server.server_port}/v1"
    usual = ["eval", "project/env.py", "--model=adder", f"--base-url={url}", "--out=run"]
    return lambda *words, **options: pentagym(*usual, *words, **options)
