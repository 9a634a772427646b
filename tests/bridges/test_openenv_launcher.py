"""An environment's folder is started by its name. compat/ starts real ones."""

import asyncio
import gc
import sys
from pathlib import Path

import pytest

import pentagym as pg
from pentagym.bridges.openenv.launcher import LocalServer, Package, find_package


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PENTAGYM_UNSAFE_HOST", raising=False)
    project = '[project]\ndependencies = ["openenv[core]>=0.2", "numpy"]'
    write(tmp_path, {"envs/dice/server/app.py": "app = None", "envs/dice/pyproject.toml": project})
    return tmp_path / "envs/dice"


def test_a_name_is_a_folder_or_a_host(folder):
    assert find_package("dice") == find_package("envs/dice") == Package(folder)
    assert not any(map(find_package, ["localhost", "gpu:8000", "a.example/x", "http://dice"]))
    with pytest.raises(pg.InputError, match="Did you mean dice"):
        find_package("dyce")
    with pytest.raises(pg.InputError, match="not an OpenEnv environment"):
        find_package("envs")


def test_in_a_checkout_the_library_is_the_checkouts(folder):
    assert Package(folder).requirements() == ["numpy", "openenv[core]>=0.2"]
    project = '[project]\ndependencies = ["fastapi"]'
    write(Path(), {"src/openenv/__init__.py": "", "pyproject.toml": project})
    assert Package(folder).requirements() == ["fastapi", "numpy"]


@pytest.mark.parametrize(
    "line",
    [
        "import subprocess",
        "from openenv.core.tools.git import Client",
        "    result = eval(action.code)",
    ],
)
def test_a_server_that_may_run_the_models_code_is_not_started(line, folder):
    write(folder, {"server/tools/run.py": line})
    with pytest.raises(pg.InputError, match="may run what the model writes"):
        pg.load_environment("openenv:dice", python=sys.executable)


def test_a_failed_start_is_explained_and_gets_only_the_keys_that_it_names(folder, monkeypatch):
    monkeypatch.setenv("DICE_API_KEY", "a")
    monkeypatch.setenv("OTHER_API_KEY", "b")
    keys = "import os  # DICE_API_KEY\nKEYS = [k for k in os.environ if k.endswith('_API_KEY')]"
    app = "from ..models import KEYS\nraise ValueError(KEYS)"
    write(folder, {"models.py": keys, "server/app.py": app})
    with pytest.raises(pg.InputError, match=r"started: ValueError: \['DICE_API_KEY'\]$"):
        pg.load_environment("openenv:dice", python=sys.executable)


def test_the_process_is_started_again_if_it_dies_and_ends_with_its_owner(folder):
    uvicorn = (
        "import time\nConfig = lambda *a, **k: None\n"
        "class Server:\n    def __init__(self, config): pass\n"
        "    def run(self, sockets): time.sleep(600)"
    )
    write(folder, {"uvicorn.py": uvicorn})
    server = LocalServer(Package(folder), sys.executable, 1)
    first, token = server._process._child, server._process.token
    first.kill()
    first.wait()
    asyncio.run(server.ready())
    child = server._process._child
    assert child.poll() is None and server.address.base_url == server._process.url
    assert token not in str(server.address.headers)
    del server
    gc.collect()
    assert child.poll() is not None
