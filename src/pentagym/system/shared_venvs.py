"""Virtual environments that share their files: uv links each one from a single cache."""

import ast
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pentagym.core.errors import InputError
from pentagym.system import install

_PIP_SETTINGS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


def create(
    name: str,
    python: str,
    requirements: Sequence[str],
    options: Sequence[str] = (),
    overrides: Sequence[str] = (),
    similar: Sequence[str] = (),
    until: str = "",
    public: Callable[[str], bool] = lambda name: False,
) -> Path:
    """A virtual environment in the cache. Blocks.

    Args:
        options: For `uv pip install`.
        overrides: Requirements that replace every other one of the same name.
        similar: Patterns for the names of environments whose bytecode it may share, the best first.
        until: A date. If the requirements can be met without later uploads, they are.
        public: Whether a name is known to be the main index's own: see `date_options`.
    """

    def fill(venv_python: Path) -> None:
        settings, variables = _settings()
        with tempfile.TemporaryDirectory() as work:
            words = [_uv(), "pip", "install", "--quiet", f"--python={venv_python}", *settings]
            words += install.Uv(Path(work)).never_pentagym
            if overrides:
                Path(work, "overrides.txt").write_text("\n".join(overrides))
                words.append(f"--override={work}/overrides.txt")
            rest = [*options, "--", *requirements]
            extra = {**variables, **os.environ}.get("UV_EXTRA_INDEX_URL", "")
            dated = date_options(until, extra.split(), public) if until else []
            try:
                install.run([*words, *dated, *rest], variables, "uv pip install")
            except InputError as error:
                if not (dated and "No solution found" in str(error)):
                    raise
                install.run([*words, *rest], variables, "uv pip install")
        _link_bytecode(venv_python.parent.parent, similar)

    return install.filled_environment(name, python, fill)


def date_options(until: str, extra_indexes: list[str], public: Callable[[str], bool]) -> list[str]:
    """uv passes over files with no date, so a private package would lose to a public namesake.

    The names that an extra index holds are exempt. If they cannot be listed, every name is.
    """
    held = set[str]()
    for index in map(urlsplit, extra_indexes):
        if index.scheme not in ("", "file"):
            return []
        try:
            folders = filter(Path.is_dir, Path(unquote(index.path)).iterdir())
            held.update(canonicalize_name(folder.name, validate=True) for folder in folders)
        except (OSError, ValueError):
            return []
    exempt = (f"--exclude-newer-package={name}=false" for name in sorted(held) if not public(name))
    return [f"--exclude-newer={until}", *exempt]


def satisfies(folder: Path, requirements: Sequence[str]) -> bool:
    """Whether that environment has them already. One with extras or a URL never counts."""
    sites = list(map(str, folder.glob("lib/*/site-packages")))

    def has(wanted: Requirement) -> bool:
        found = distributions(name=wanted.name, path=sites)
        return not (wanted.extras or wanted.url) and any(
            d.version in wanted.specifier for d in found
        )

    return all(has(Requirement(line)) for line in requirements)


def find_python(allowed: str) -> str | None:
    """An installed Python whose version is allowed. None is downloaded."""
    with suppress(InputError):
        words = ["python", "find", "--system", "--no-project", "--no-python-downloads", allowed]
        return install.run([_uv(), *words], _settings()[1])
    return None


def _uv() -> str:
    def fill(folder: Path) -> None:
        install.install_packages(Path(sys.executable), ["uv"], f"--target={folder}")

    return shutil.which("uv") or str(install.installed("uv", fill) / "bin" / "uv")


def _settings() -> tuple[list[str], dict[str, str]]:
    """uv's options and variables. It ignores pip's settings, which may name a private index."""
    pip = _pip_settings(tuple(sorted(v for v in os.environ.items() if v[0].startswith("PIP_"))))
    # Variables, since an index's URL may hold a password.
    variables = {
        uv: " ".join(pip[name].split()) for name, uv in _PIP_SETTINGS.items() if name in pip
    }
    if "find-links" in pip:
        variables["UV_FIND_LINKS"] = ",".join(pip["find-links"].split())
    if "extra-index-url" in pip:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # what pip does
    # A link cannot cross file systems, so uv's cache lies beside the environments.
    variables["UV_CACHE_DIR"] = str(install.cache_folder() / "uv-cache")
    options = [f"--constraint={file}" for file in pip.get("constraint", "").split()]
    if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options.append("--no-index")
    return options, {name: value for name, value in variables.items() if name not in os.environ}


@cache
def _pip_settings(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    if not importlib.util.find_spec("pip"):
        return {}
    listed = install.run([sys.executable, "-P", "-m", "pip", "config", "list"], dict(variables))
    given = dict(line.split("=", 1) for line in listed.splitlines() if "=" in line)
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in given.items()
        if key.startswith(section)
    }


def _link_bytecode(folder: Path, similar: Sequence[str]) -> None:
    """uv shares sources only. Compiling them again would take seconds, and 50 MB or more."""
    for pattern in similar:
        others = (found.parent for found in folder.parent.glob(f"{pattern}/pyvenv.cfg"))
        finished = [other for other in others if other.suffix != ".unfinished"]
        if not finished:
            continue
        other = max(finished, key=lambda path: path.stat().st_mtime)
        for compiled in other.glob("lib/**/__pycache__/*.pyc"):
            target = folder / compiled.relative_to(other)
            with suppress(OSError, ValueError):
                sources = (importlib.util.source_from_cache(str(p)) for p in (compiled, target))
                if os.path.samefile(*sources):  # noqa: PTH121
                    target.parent.mkdir(exist_ok=True)
                    target.hardlink_to(compiled)
