"""Stands in for Gym's Python, and spares each of its runs the seconds that importing Gym takes.

`serve SOCKET` imports Gym once, and forks for each `run SOCKET PROGRAM ARGS...`, whose streams,
folder and variables the child takes over.
"""

import importlib
import json
import os
import runpy
import socket
import sys
import traceback
from pathlib import Path

_PRELOADED = ("nemo_gym.global_config", "nemo_gym.server_utils", "nemo_gym.base_resources_server")


def serve(path):
    for module in _PRELOADED:
        importlib.import_module(module)
    listener = socket.create_server(path, family=socket.AF_UNIX)
    print("ready", flush=True)
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                status = _child(connection)
                sys.stderr.flush()
                connection.send(bytes([status]))
                os._exit(status)


def _child(connection):
    os.setsid()
    for target, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, target)
        os.close(stream)
    sys.argv[:], folder, variables = json.loads(connection.makefile().readline())
    os.chdir(folder)
    os.environ.update(variables)
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def run(path, *words):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([words, str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        return connection.recv(1) != b"\0"


if __name__ == "__main__":
    sys.exit({"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:]))
