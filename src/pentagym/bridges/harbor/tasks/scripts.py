"""What can be told of a task's tests from their text: what they run, import, install and reach."""

import os
import posixpath
import re
import sys
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pentagym.bridges.harbor.tasks import files
from pentagym.sandbox.inside.planted import PACKAGE_STATE
from pentagym.sandbox.rooted import Entry, Guard

SCRIPT = b"test.sh"

_READ_BYTES = 2**20
_WORD = re.compile(r"[\w/+.-]+")
_COMMENT = re.compile(r"^\s*#(?!!).*", re.MULTILINE)
_SHELLS = ("/bin/bash", "/bin/sh")
_IMPORT = re.compile(r"\b(?:import|from)[ \t]+(\w+)")
_INSTALLED = re.compile(r"\b(?:pip3?|uv|pipx)\b[^\n;&|]*?\b(?:install|add|with)\b([^\n;&|]*)")
_WITH = re.compile(r"(?:--with|-w)[ =]+[\"']?([\w-]+)")
_APT = re.compile(r"\bapt(-get)?\b[^\n;&|]*\b(install|update)\b")
_SYSTEM_INSTALL = re.compile(r"\b(apt(-get)?|dnf|yum)\b[^\n;&|]*\binstall\b|\bapk add\b")
_PIP_INSTALL = re.compile(r"\bpip3? install\b")
_OWN_PLACE = re.compile(r"venv|virtualenv|--target|--prefix")
_FETCHES = re.compile(r"\b(install|curl|wget|uvx?|npx|clone|socket)\b|https?://")
_LOOPBACK_PORT = re.compile(r"\b(?:localhost|127\.0\.0\.1)[\"']?[:/, ]+(\d{2,5})\b")
_ASSIGNED = re.compile(r"(?m)^\s*(?:export +)?(\w+)=([\w/.~${}-]+)\s*$")
_PATH = r"(?<![^\s=(])(?P<path>[\w/.~][\w/.~-]*)"
_FLAGS = r"(?:(?:-p|--python|--prompt) +\S+ +|-\S+ +)*+"
_VENVS = (
    ("used", rf"{_PATH}/bin/(?:activate|python[.\d]*|pytest|pip3?)(?![\w.-])"),
    ("used", r"\b(?:uv|poetry|pdm) +run\b"),
    ("made", rf"(?:-m +venv|\buv +venv|(?:^|[\n;&]|-m) *virtualenv) +{_FLAGS}(?!2>){_PATH}"),
    ("made", rf"\buv +(?:add\b|sync\b|venv +{_FLAGS}(?:$|[\n;&|>]|2>))"),
)
_COMPUTED = r"[^\s;&|]*[$`*?]"
_COMPUTED_VENVS = (
    r"[$`*?)][^\s;&|:]*/bin/(?:activate|python[.\d]*|pytest|pip3?)(?![\w.-])",
    rf"(?:-m +venv|\buv +venv|\bvirtualenv) +{_FLAGS}{_COMPUTED}",
    r"\b(?:UV_PROJECT_ENVIRONMENT|VIRTUAL_ENV)=|\buv\b[^\n;&|]* --(?:project|directory)\b",
    r"\b(?:poetry|pipenv|hatch) +(?:run|install|sync|test)\b|(?:^|[\n;&]|-m|uvx) *[tn]ox\b",
)
_COMPUTED_MOVE = re.compile(rf"\bcd +{_COMPUTED}|\bpushd ")
_VENV_IN_PYTHON = re.compile(
    r"\b(?:import|from) +(?:venv|virtualenv)\b|[\"' ](?:-m|uv)\W+v(?:irtual)?env\b"
)
# What pytest and pip are made of, and what they or Python itself try to import.
_TOOLS = (
    "pytest _pytest pluggy iniconfig packaging pygments py exceptiongroup tomli colorama pip uv "
    "argcomplete setuptools pkg_resources _distutils_hack keyring socks sitecustomize "
    "usercustomize apport_python_hook org _wmi backports_abc"
)


@dataclass(frozen=True)
class TestScripts:
    __test__ = False

    script: str
    """test.sh, without comments."""
    shell: str
    """That and the other shell scripts."""
    python: str
    code: str
    """Both kinds of file."""

    @classmethod
    def of(cls, tests: Iterable[Entry]) -> Self:
        texts = {
            entry.path: _COMMENT.sub("", entry.content[:_READ_BYTES].decode(errors="replace"))
            for entry in tests
            if entry.path.endswith((b".sh", b".py"))
        }
        shell = "\n".join(text for path, text in texts.items() if path.endswith(b".sh"))
        python = "\n".join(text for path, text in texts.items() if path.endswith(b".py"))
        code = "\n".join(texts.values())
        return cls(texts.get(SCRIPT, ""), shell.replace("\\\n", " "), python, code)

    @classmethod
    def read(cls, folders: Iterable[Path], task: Path) -> Self:
        return cls.of(
            entry._replace(path=os.fsencode(path.relative_to(folder)))
            for folder in folders
            for path in sorted(folder.rglob("*"))
            if path.suffix in (".sh", ".py") and path.is_file() and not path.is_symlink()
            for entry in files.entries(path, task)
        )

    def programs(self) -> list[str]:
        """Words that may be programs. Paths count only in system folders: others may be work."""
        words = _WORD.findall(self.script)
        names = (w for w in words if "/" not in w or w.startswith(("/bin/", "/usr/bin/")))
        return list(dict.fromkeys([*_SHELLS, *names]))

    def file_names(self) -> set[str]:
        return {word.rpartition("/")[2] for word in _WORD.findall(self.code) if "." in word}

    def may_fetch(self) -> bool:
        return bool(_FETCHES.search(self.code))

    def changes_system(self) -> bool:
        in_place = _PIP_INSTALL.search(self.shell) and not _OWN_PLACE.search(self.shell)
        return bool(in_place or _SYSTEM_INSTALL.search(self.shell))

    def venvs(self) -> dict[str, str]:
        """See `Guard`. A relative path counts from the last `cd`, or from the work folder."""
        text, found = self._expanded(), {}
        for use, pattern in _VENVS:
            for match in re.finditer(pattern, text):
                path = posixpath.normpath(match.groupdict().get("path", ".venv"))
                name = posixpath.basename(path)
                if use == "used" and not re.search("env|test", name) and "activate" not in match[0]:
                    continue
                moves = re.findall(rf"\bcd +{_PATH}", text[: match.start()])
                whole = path if path[0] == "~" else posixpath.join("", *moves, path)
                tested = re.search(rf"(\s-[de]|\brm +-\w+) +(\S*/)?{re.escape(name)}/?[\s;]", text)
                found[posixpath.normpath(whole)] = "tested" if tested else use
        return found

    def computed_venvs(self) -> str | None:
        """See `Guard`. Tests that have none may well run the policy's program in its own."""
        assigned = Counter(re.findall(r"\b(\w+)=", self.shell))
        text = self._expanded(but={name for name, times in assigned.items() if times > 1})
        moved = _COMPUTED_MOVE.search(text) and self.venvs()
        in_python = _VENV_IN_PYTHON.search(self.python)
        if not (moved or in_python or any(re.search(each, text) for each in _COMPUTED_VENVS)):
            return None
        tested = re.search(rf"(\s-[de]|\brm +-\w+) +{_COMPUTED}", text)
        return "tested" if tested or moved or in_python else "made"

    def _expanded(self, but: Container[str] = ()) -> str:
        """The shell scripts without quotes, and with the variables that have a plain value."""
        text = re.sub(r"[\"']", "", self.shell).replace("\n", " \n") + " "
        for name, value in reversed([("HOME", "~"), ("PWD", "."), *_ASSIGNED.findall(text)]):
            if name not in but:
                text = re.sub(rf"\$({name}\b|\{{{name}\}})", value, text)
        return text

    def guard(self, instruction: str, *, online: bool, continues: bool) -> Guard:
        lines = " ".join(_INSTALLED.findall(self.shell))
        names = [*re.findall(r"(?<!\S)[\"']?([A-Za-z][\w-]*)", lines), *_WITH.findall(self.shell)]
        installed = {name.lower().replace("-", "_") for name in names}
        reset = ["/etc/apt", "/etc/dpkg", *PACKAGE_STATE] if _APT.search(self.shell) else []
        return Guard(
            instruction=instruction,
            reserved=sorted({*sys.stdlib_module_names, *_TOOLS.split(), *installed}),
            imported=sorted({name.lower() for name in _IMPORT.findall(self.code)}),
            may_install=online or "install" in instruction.lower(),
            # Tests that ask dpkg what is installed must get the policy's answer.
            reset=[path for path in reset if not (path == "/var/lib/dpkg" and "dpkg" in self.code)],
            continues=continues,
            venvs=self.venvs(),
            computed=self.computed_venvs(),
        )


def loopback_ports(text: str) -> set[int]:
    return set(map(int, _LOOPBACK_PORT.findall(text)))
