"""Write a new environment from the files in `template`."""

import re
from dataclasses import dataclass
from pathlib import Path
from string import Template

from pentagym.core.errors import InputError
from pentagym.environment.loading import bundled_names

_TEMPLATE = Path(__file__).with_name("template")
_FILES = {
    "module.py.in": "$module.py",
    "test.py.in": "test_$module.py",
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "gitignore.in": ".gitignore",
}


@dataclass(frozen=True)
class Scaffold:
    name: str
    folder: str
    module: str
    files: list[str]


def scaffold(name: str, out: Path | None = None) -> Scaffold:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InputError(
            f"{name!r} will not do as a name. Use lower-case letters, digits and hyphens, "
            "as in stock-count; --out chooses the folder."
        )
    if name in bundled_names():
        raise InputError(f"{name} is the name of a bundled environment. Choose another.")
    # With the suffix, an environment called json or rich does not take that package's place.
    module = f"{name.replace('-', '_')}_env"
    values = {"name": name, "module": module, "package": module.replace("_", "-")}
    files = {}
    for source, target in _FILES.items():
        text = Template((_TEMPLATE / source).read_text()).substitute(values)
        files[Template(target).substitute(values)] = text
    folder = out or Path(name)
    _write(folder, files)
    return Scaffold(name, str(folder), str(folder / f"{module}.py"), list(files))


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        if folder.exists() and (folder.is_file() or {p.name for p in folder.iterdir()} - {".git"}):
            raise InputError(f"{folder} already exists. Choose another name, or --out DIR.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None
