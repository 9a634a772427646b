"""Loads each verifiers package in a folder, with no network and no keys. Needs bubblewrap.

Loading includes the trial rollout that picks its release. A package that stops at a download is
counted apart, and its code past that point has not run. One that lacks a key has loaded with a
placeholder. One that needs torch or a git repository is not tried. An endless task set is cut to
100. Results are kept under PENTAGYM_CACHE, so a census resumes: delete a package's file in
`verifiers-census` to load it again.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pentagym as pg
from pentagym.bridges import children
from pentagym.bridges.pipes import Child
from pentagym.bridges.requirements import requirement
from pentagym.bridges.verifiers import environment, packages
from pentagym.system import install

from . import Entry

_LOAD_SECONDS = 900
_KEPT = ("PATH", "PYTHONPATH", "LANG", "UV_PYTHON_DOWNLOADS", *children.NO_TELEMETRY)
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "ANONYMIZED_TELEMETRY": "False"}
_TORCH = "needs torch"
_KEYS = re.compile(r"\b[A-Z][A-Z_]*_(?:KEY|TOKEN)\b")
_DOWNLOAD = re.compile(
    r"Offline|ConnectionError|ConnectError|URLError|name resolution|Network is unreachable"
    r"|LocalEntryNotFound|'git', 'clone'|Failed to (download|clone|fetch)|Could not resolve host"
    r"|Unable to find 'http|Failed to load \w+ dataset|nltk_data"
)
_REFUSED = {
    f"did not load in {_LOAD_SECONDS} s": r"ended with status 124",
    "needs a container or --unsafe-host": r"needs a container|commands on this machine",
    "has several agents for the policy": r"exactly one of its agents",
    "needs an argument": r"missing a required argument|never end",
    "its dependencies do not install": r"pip install` failed",
    "imports what it does not declare": r"ModuleNotFoundError",
    "works on no release that it allows": r"works on no release|asks for verifiers",
}


def census(folder: Path) -> Iterator[Entry]:
    results = install.cache_folder() / "verifiers-census"
    results /= hashlib.sha256(bytes(folder)).hexdigest()[:12]
    results.mkdir(parents=True, exist_ok=True)
    for path in sorted(file.parent for file in folder.glob("*/pyproject.toml")):
        if not (file := results / f"{path.name}.json").exists():
            entry, detail = _load(path)
            file.write_text(json.dumps({"entry": asdict(entry), "detail": detail}))
        yield Entry(**json.loads(file.read_text())["entry"])


def _load(path: Path) -> tuple[Entry, str]:
    try:
        package = packages.locate(str(path))
        if _needs_repository(package):
            return Entry(path.name, "skipped", "needs a package from git"), ""
        text = package.source_text()
        asks = re.search(r"(?i)api_key|_TOKEN\b|OpenAI\(|judge|sandbox", text)
        keys = {"OPENAI_API_KEY", "PRIME_API_KEY", *_KEYS.findall(text)} if asks else set()
        detail = _loaded(path, package, keys)
    except pg.InputError as error:
        if _TORCH in str(error):
            return Entry(path.name, "skipped", _TORCH), ""
        if _DOWNLOAD.search(str(error).rpartition("On verifiers")[2]):
            return Entry(path.name, "lacks", "a download or a service"), str(error)
        known = (reason for reason, sign in _REFUSED.items() if re.search(sign, str(error)))
        return Entry(path.name, "refused", next(known, "another error while loading")), str(error)
    try:
        return Entry(path.name, "loads"), _loaded(path, package, set()) if keys else detail
    except pg.InputError as error:
        return Entry(path.name, "lacks", "a key"), f"{detail}, with a placeholder. {error}"


def _loaded(path: Path, package: packages.Package, keys: set[str]) -> str:
    arguments = {"select.limit": 100} if package.generation() == "current" else {}
    with (
        tempfile.TemporaryDirectory() as home,
        patch.object(environment, "Child", partial(_confined, home, path, keys)),
        patch.object(install, "run", _without_torch),
    ):
        env = pg.load_environment(f"verifiers:{path}", **arguments)
        env.harness.close()
    return f"{len(list(env.tasks))} tasks on {env.harness._identity['version']}"


def _needs_repository(package: packages.Package) -> bool:
    remote = any("git" in source for given in package.sources.values() for source in given)
    return remote or any(requirement(line).url for line in package.requires)


def _has_dependencies(command) -> bool:
    """Beyond verifiers, which needs no torch."""
    others = (w for w in command[command.index("--") + 1 :] if w not in ("uv", "openai<3"))
    sourced = any(word.startswith("--requirements=") for word in command)
    return sourced or not all(word.startswith("verifiers==") for word in others)


def _without_torch(command, env=None, name=None, run=install.run):
    if name == "uv pip install" and _has_dependencies(command):
        words = [word.removeprefix("--requirements=") for word in command[: command.index("--")]]
        plan = ["compile" if word == "install" else word for word in words]
        with tempfile.NamedTemporaryFile("w", suffix=".in") as file:
            print(*command[len(plan) + 1 :], sep="\n", file=file, flush=True)
            run([*plan, file.name, f"--output-file={file.name}.txt"], env, name)
        resolved = (output := Path(f"{file.name}.txt")).read_text()
        output.unlink()
        if re.search(r"^torch==", resolved, re.MULTILINE):
            raise pg.InputError(_TORCH)
    return run(command, env, name)


def _confined(home, package, keys, command, variables, cwd, settings) -> Child:
    """It may write to its own folder, and bytecode to its virtual environment."""
    words = ["timeout", str(_LOAD_SECONDS), "bwrap", "--unshare-net", "--unshare-pid"]
    words += ["--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    words += ["--tmpfs", "/run", "--tmpfs", "/tmp"]  # verifiers' tool servers ignore TMPDIR
    for needed in (package.parent.parent, install.cache_folder(), Path(pg.__file__).parent):
        words += ["--ro-bind", str(needed), str(needed)]
    for writable in (home, package, Path(command[0]).parent.parent):
        words += ["--bind", str(writable), str(writable)]
    given = {name: value for name, value in {**os.environ, **variables}.items() if name in _KEPT}
    given |= _OFFLINE | {"HOME": home, "TMPDIR": home} | dict.fromkeys(keys, "placeholder")
    words += ["env", "-i", *(f"{name}={value}" for name, value in given.items())]
    return Child([*words, *command], {}, home, settings)
