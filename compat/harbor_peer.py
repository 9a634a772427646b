"""The real Harbor, and base images made of this machine's files, so that no registry is needed."""

import importlib.metadata
import json
import os
import re
import shutil
import tarfile
from functools import cache
from pathlib import Path

from packaging.requirements import Requirement

from bench.common import INSTALL_TIMEOUT, PEERS, ROOT, BenchError, run, venv_of

# Named as Harbor's template and our export name them, in a store of the tests' own.
UBUNTU, PYTHON = "docker.io/library/ubuntu:24.04", "docker.io/library/python:3.12-slim"
WITH_PACKAGES = "localhost/with-packages"
PROGRAMS = "bash cat chmod cp env find grep id ls mkdir mv rm sh sleep tar tee touch tr true wc"
UNUSED = re.compile(r"/(test|tests|config-.*|idlelib|lib2to3|pydoc_data|distutils|ensurepip)$")


@cache
def venv():
    return venv_of("harbor", _python())


def _python():
    """Harbor needs 3.12 or later."""
    prefix = PEERS / "python-3.12"
    for python in ("python3.13", "python3.12", prefix / "bin" / "python"):
        if shutil.which(python) and not run([python, "-V"], timeout=60, check=False).status:
            return shutil.which(python)
    if not shutil.which("micromamba"):
        raise BenchError("Harbor needs python3.12, python3.13 or micromamba on PATH.")
    create = ["micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
    run([*create, "python=3.12"], timeout=INSTALL_TIMEOUT)
    return prefix / "bin" / "python"


def harbor(*words, home, program="harbor", check=True):
    quiet = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(home)}
    variables = os.environ | quiet | {"PYTHONPATH": str(ROOT / "compat")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # it has much to compile
    command = [venv() / "bin" / program, *map(str, words)]
    return run(command, timeout=1800, env=variables, cwd=home, check=check)


def harbor_run(tasks, home, agent="harbor_plugins:Obedient"):
    """Each trial's result.json, by the name of its task."""
    job = Path(home, "jobs", agent.partition(":")[0])
    flags = ["-e", "harbor_plugins:Bubblewrap", "-o", job.parent, "--job-name", job.name]
    harbor("run", "-p", tasks, "-a", agent, *flags, "-n", 2, "-q", "-y", home=home)
    results = [json.loads(path.read_text()) for path in job.glob("*/result.json")]
    return {result["task_name"]: result for result in results}


def rewards_of(results):
    found = {name: result["verifier_result"] for name, result in results.items()}
    return {name: result and result["rewards"]["reward"] for name, result in found.items()}


def make_store(folder):
    """Variables that point Podman and buildah at a new store, with every registry out of reach."""
    driver = "overlay" if os.geteuid() == 0 else "vfs"  # which copies a whole image for each line
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "{driver}"\nrunroot = "{folder}/run"\ngraphroot = "{folder}/graph"\n'
    )
    blocked = (
        f'[[registry]]\nlocation = "{x}"\nblocked = true\n' for x in ("docker.io", "localhost")
    )
    (folder / "registries.conf").write_text("".join(blocked))
    return {
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf"),
    }


def unmount_store(folder):
    """buildah leaves an image mounted after writing it out."""
    points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    if ours := [point for point in reversed(points) if Path(point).is_relative_to(folder)]:
        run(["umount", *ours], timeout=60)


def make_image(name, folder):
    """UBUNTU has no Python, as the real one has none."""
    programs = [shutil.which(each, path="/usr/bin:/bin") for each in PROGRAMS.split()]
    trees, linked = {}, []
    if name != UBUNTU:
        library = Path(
            run(["/usr/bin/python3", "-c", "import os; print(os.__file__)"], timeout=60).stdout
        ).parent
        programs.append("/usr/bin/python3")
        trees, linked = {library: library}, list(library.glob("lib-dynload/*.so"))
        if name == WITH_PACKAGES:
            site = Path("/usr/local/lib", library.name, "dist-packages")
            trees |= {path: site / path.name for path in _our_dependencies()}
            linked += [file for path in trees if path != library for file in path.rglob("*.so")]
    shared = set(re.findall(r"(/\S+) \(0x", run(["ldd", *programs, *linked], timeout=60).stdout))
    # OpenCode's binary asks for these.
    libc = next(Path(path) for path in shared if "/libc.so" in path)
    shared |= {str(libc.with_name(x)) for x in ("libm.so.6", "libdl.so.2", "libpthread.so.0")}
    with tarfile.open(folder / "image.tar", "w", dereference=True) as archive:
        for file in {*programs, *shared, "/bin/bash", "/bin/sh"}:
            archive.add(file)
        for source, path in trees.items():
            archive.add(
                source, path, filter=lambda item: None if UNUSED.search(item.name) else item
            )
    (folder / "Dockerfile").write_text("FROM scratch\nADD image.tar /\nENV PATH=/usr/bin:/bin\n")
    run(["buildah", "build", f"--tag={name}", folder], timeout=600)


def _our_dependencies():
    """Already installed, so that the exported Dockerfile's `pip install` needs no network."""
    pending, seen, paths = ["pip", "pentagym"], set(), set()
    while pending:
        found = importlib.metadata.distribution(pending.pop())
        if found.name not in seen:
            seen.add(found.name)
            needs = map(Requirement, found.requires or ())
            pending += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
            tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
            paths |= {Path(found.locate_file(top)) for top in tops if found.name != "pentagym"}
    return paths
