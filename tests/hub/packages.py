"""Small packages and repositories to install, and a Python to install them into."""

import inspect
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ENV = "import pentagym as pg\nenv = pg.Environment([{!r}], reward=lambda rollout: 1)\n"


def write_wheel(folder, name, version="1.0", requires=(), offers=(), code=""):
    import zipfile

    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        "Summary: Riddles.",
    ]
    files = {
        f"{module}.py": code,
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {r}" for r in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[pentagym.envs]\n"
        + "".join(f"{offered} = {module}:env\n" for offered in offers),
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    wheel = f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{wheel}", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
    return wheel


def write_project(folder, name="riddle-env", prompt="first", build_requires=(), **wheel):
    """It builds itself, so it needs no index. Running any of it leaves ../ran behind."""
    wheel = {"name": name, "offers": ["riddle"], "code": ENV.format(prompt)} | wheel
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(
        f"[build-system]\nrequires = {json.dumps(list(build_requires))}\n"
        'build-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        f"open({str(folder.parent / 'ran')!r}, 'w').close()\n{inspect.getsource(write_wheel)}\n"
        "def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):\n"
        f"    return write_wheel(wheel_directory, **{wheel!r})\n"
    )
    return folder


def git(folder, *words):
    who = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    return subprocess.check_output(["git", "-C", folder, *who, *words], text=True).strip()


def commit(folder):
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=Change")
    git(folder, "update-server-info")  # so that a plain file server can serve it
    return git(folder, "rev-parse", "HEAD")


@dataclass
class Python:
    """A virtual environment, used from the folder `cwd`."""

    folder: Path
    cwd: Path
    env: dict[str, str] = field(default_factory=dict)

    def run(self, *words, stdin=subprocess.DEVNULL):
        command = [self.folder / "bin" / "python", "-P", *words]
        options = {"cwd": self.cwd, "env": os.environ | self.env, "stdin": stdin}
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    def pentagym(self, *words, **options):
        return self.run("-m", "pentagym", *words, **options)

    def json(self, *words):
        done = self.pentagym(*words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def prompt(self, name):
        code = (
            f"import pentagym as pg; print(next(iter(pg.load_environment({name!r}).tasks)).prompt)"
        )
        return self.run("-c", code).stdout.strip()

    def use_index(self, folder):
        """From now on, the wheels in this folder are all that installers can find."""
        folder.mkdir(exist_ok=True)
        (folder / "uv.toml").write_text(f"no-index = true\nfind-links = [{str(folder)!r}]\n")
        self.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}
        self.env |= {"UV_CONFIG_FILE": str(folder / "uv.toml"), "UV_NO_CACHE": "1"}
        return folder


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class StockClerk(BaseHTTPRequestHandler):
    """A chat endpoint that solves the environment which `pentagym new` writes."""

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        message = {"role": "assistant", "content": last["content"]}
        if last["role"] == "user" and (item := re.search(r"\d+", last["content"])):
            function = {"name": "units_in_stock", "arguments": f'{{"item": {item[0]}}}'}
            message = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
        self.send_response(200)
        self.end_headers()
        body = {"choices": [{"message": message, "finish_reason": "stop"}]}
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
