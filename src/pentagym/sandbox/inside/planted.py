"""Which of the policy's files the tests' own programs would load without being asked to.

Those are start-up files, and programs and libraries that replace or shadow the image's. A file
that the task's instruction names is the work, and is never among them.
"""
# ruff: noqa: PTH112, PTH113, PTH114, PTH118, PTH119, PTH123, PTH207 (pathlib is slow)

from __future__ import annotations

import os
import re
import struct
from glob import glob

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any

PACKAGE_STATE = ("/var/lib/dpkg", "/var/lib/apt", "/var/cache/apt", "/var/cache/debconf")

_IN_ETC = r"ld\.so\.(preload|conf.*)|profile(\.d)?|bash\.bashrc|environment|wgetrc|python3[.\d]*"
_IN_HOME = (
    r"\.(bashrc|bash_profile|bash_login|profile|curlrc|wgetrc|npmrc|npm|node_modules|pip)"
    r"|\.(cache|config|local/share)/(pip|uv|curlrc)|\.local/bin/env|\.pydistutils\.cfg"
)
_START_UP = rf"/etc/({_IN_ETC}|(xdg/)?(pip|uv)|ssl/openssl\.cnf)|.*/pip\.conf"
_BESIDE_PYTHON = r"pyvenv\.cfg|pybuilddir\.txt|.*\._pth|python3\d*\.zip|glibc-hwcaps"
_TOOL_SETTINGS = r"conftest\.py|\.?pytest\.(ini|toml)|uv\.toml"
_PROJECT_FILES = r"tox\.ini|setup\.(cfg|py)|pyproject\.toml|__init__\.py|\.python-version|\.venv"
_RUNNERS = r"curl|wget|uvx?|pytest|py\.test|(pip|python)[.\d]*|(ba)?sh|env|apt(-get)?"
_LIBRARIES = r"(/usr(/local)?)?/(lib(64|exec)?|share/perl5?)/.*"
_PYTHON = r"(.*/lib(?:64)?/python3[.\d]*)/(?:((?:site|dist)-packages)(?:/|$))?([^/]*)(.*)"
_ON_THE_WAY = r"lib|\.local|python3[.\d]*|(site|dist)-packages"
_MODULE = r"(\w+)\.(pyc?|(.*\.)?so)"
_LOADER_CACHE = b"glibc-ld.so.cache1.1"
_READ_BYTES = 2**22


class Rules:
    """`given` is a `sandbox.rooted.Guard`. The `originals` are folders that stand for the root.

    `found` are the policy's folders that the tests might take for a virtual environment.
    """

    def __init__(self, given: dict[str, Any], originals: list[str], found: Any = ()) -> None:
        self._originals = originals
        self._instruction = given["instruction"]
        self._words = {word.lower() for word in re.findall(r"\w+", self._instruction)}
        self._reserved, self._imported = set(given["reserved"]), set(given["imported"])
        self._workdir = given["workdir"]
        self._may_install, self._reset = given["may_install"], given["reset"]
        self._home = given["variables"]["HOME"].rstrip("/")
        self._shell_start = given["variables"].get("BASH_ENV")
        self._programs = [*given["variables"]["PATH"].split(":"), f"{self._home}/.local/bin"]
        self.venvs = self._tests_venvs(given["venvs"])
        """Those that must not come from the policy, with how the tests use each."""
        for path in sorted(found):
            if not self.in_venv(path) and self._may_be_computed(path):
                self.venvs[path] = given["computed"]
        prefixes = {"/usr", "/usr/local", *map(os.path.dirname, self._programs), *self.venvs}
        packages = self._listed(f"{prefix}/lib/python3*/*-packages/*" for prefix in prefixes)
        self._packages = set(map(_package_name, packages))
        self._shared = self._listed(
            f"{p}/lib*/{m}*.so*" for p in ("", *prefixes) for m in ("", "*/")
        )

    def hides(self, path: str, source: str) -> bool:
        """Whether the tests get the original of `path`. The policy's version is at `source`."""
        if self._is_named(path):
            return False
        if self._spoils_venv(path, source):
            return True
        if path in self._reset or path == self._shell_start or self._starts_up(path):
            return True
        if python := re.fullmatch(_PYTHON, path):
            base, site, name, rest = python.groups()
            return self._in_python(source, base, site, name, rest)
        return self._redirects(path, source) or self._replaces_code(path, source)

    def shadows(self, folder: str, name: str, is_package: bool) -> bool:
        """Whether a new entry in a folder that Python searches first would replace a module."""
        if (f"{name}/" if is_package else name) in self._instruction:
            return False
        if self._is_named(os.path.join(folder, name)):
            return False
        module = re.fullmatch(_MODULE, name)
        stem = name if is_package else module[1] if module else None
        taken = stem in self._reserved or stem in self._packages
        return taken or bool(re.fullmatch(rf"{_TOOL_SETTINGS}|pytest.*\.(dist|egg)-info", name))

    def needs_copy(self, path: str) -> bool:
        """Whether it was judged by its content, which a link would let the policy change."""
        return path.endswith((".pth", "/entry_points.txt", "/ld.so.cache"))

    def in_venv(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{venv}/") for venv in self.venvs)

    def _tests_venvs(self, given: dict[str, str]) -> dict[str, str]:
        """Those in the scripts, and the image's on PATH, but for any that the policy is to make."""
        on_path = map(os.path.dirname, self._programs)
        found = {each: "used" for each in on_path if self._original(f"{each}/pyvenv.cfg")}
        for name, use in given.items():
            path = os.path.normpath(os.path.join(self._workdir, re.sub("^~", self._home, name)))
            asked_for = self._is_named(path) or (use != "made" and self._is_mentioned(path))
            is_other = asked_for or self._original(path) or path == self._workdir
            if self._original(f"{path}/pyvenv.cfg") or not is_other:
                found[path] = use
        return found

    def _may_be_computed(self, path: str) -> bool:
        if self._original(f"{path}/pyvenv.cfg"):
            return True
        asked_for = self._is_named(path) or self._is_mentioned(path)
        holds_more = f"{self._workdir}/".startswith(f"{path}/") or f"{path}/bin" in self._programs
        return not (asked_for or holds_more or self._original(path))

    def _is_mentioned(self, venv: str) -> bool:
        short = re.escape(os.path.basename(venv))
        either = rf"(?<![\w-]){short}(?![\w-])|virtual ?env|\bvenv\b"
        return bool(re.search(either, self._instruction, re.IGNORECASE))

    def _spoils_venv(self, path: str, source: str) -> bool:
        """The tests get none of the policy's, and of the image's only its new packages."""
        original, is_link = self._original(path), os.path.islink(source)
        if any(venv.startswith(f"{path}/") for venv in self.venvs):
            return is_link and original is None
        python = re.fullmatch(_PYTHON, path)
        if not self.in_venv(path) or (python and python[2] and python[3]):
            return False
        if original is not None:
            return is_link or os.path.islink(original) or not os.path.isdir(source)
        folder, name = os.path.split(path)
        is_script = folder.endswith("/bin") and os.path.isfile(source)
        if path in self.venvs or not is_script or "." in name or re.fullmatch(_RUNNERS, name):
            return True
        shadows = any(self._original(f"{each}/{name}") for each in self._programs)
        return is_link or shadows or not (self._may_install or name.lower() in self._words)

    def _starts_up(self, path: str) -> bool:
        folder, name = os.path.split(path)
        if re.fullmatch(rf"{_START_UP}|{re.escape(self._home)}/({_IN_HOME})", path):
            return not ("." in name and name in self._instruction)
        if folder == "/":  # pytest searches every folder above /tests
            return bool(re.fullmatch(f"{_TOOL_SETTINGS}|{_PROJECT_FILES}", name))
        ours = path.startswith("/usr/") or self._original(path) is not None
        return ours and bool(re.fullmatch(_BESIDE_PYTHON, name))

    def _redirects(self, path: str, source: str) -> bool:
        """Whether a link would lead the tests' programs to files that no rule has seen."""
        folder, name = os.path.split(path)
        original, is_link = self._original(path), os.path.islink(source)
        if folder == "/" or path.startswith(("/usr/", f"{self._home}/.")):
            if original is not None:
                was_link = os.path.islink(original)
                return (folder == "/" and was_link) or (is_link and os.path.isdir(original))
            on_the_way = folder not in self._programs and re.fullmatch(_ON_THE_WAY, name)
            return is_link and bool(on_the_way or path in self._programs)
        return folder == "/etc/alternatives" and bool(original and re.fullmatch(_RUNNERS, name))

    def _replaces_code(self, path: str, source: str) -> bool:
        folder, name = os.path.split(path)
        if path == "/etc/ld.so.cache":
            before, now = _libraries(self._original(path)), _libraries(source)
            return not before or any(now.get(key) != paths for key, paths in before.items())
        if os.path.isdir(source) and not os.path.islink(source):
            return False
        asked_for = name.partition(".")[0].lower() in self._words
        asked_for |= self._workdir != self._home and path.startswith(f"{self._workdir}/")
        if folder in self._programs:
            taken = any(self._original(f"{each}/{name}") for each in self._programs)
            if re.fullmatch(_RUNNERS, name):
                return taken or not asked_for
            return taken and not (asked_for and folder not in ("/usr/bin", "/bin"))
        if re.fullmatch(_LIBRARIES, path) and not (asked_for and path.startswith("/usr/local/")):
            return self._original(path) is not None or name in self._shared
        return False

    def _in_python(self, source: str, base: str, site: str | None, name: str, rest: str) -> bool:
        if site is None:  # a folder is searched, so that a file which the instruction names is kept
            is_folder = os.path.isdir(source) and not os.path.islink(source)
            known = is_folder and self._original(f"{base}/{name}{rest}")
            return not known and self._original(f"{base}/os.py") is not None
        shared = base.startswith(("/usr/", f"{self._home}/.local/"))
        if not (shared or self._original(f"{base}/{site}")):
            return False  # a Python that the policy made
        if not name:
            return os.path.islink(source)
        if rest:
            linked = os.path.islink(source)
            return rest == "/entry_points.txt" and (linked or b"pytest11" in _content(source))
        package = _package_name(name)
        if name.endswith(".pth"):
            return not self._is_plain_path_file(package, source)
        if package in self._reserved or name == "__pycache__":
            return True
        if os.path.islink(source) and name.endswith("-info"):
            return True
        if package in self._words:
            return False
        return package in self._packages or not self._may_install

    def _is_plain_path_file(self, package: str, source: str) -> bool:
        """Python runs a line that starts with `import`, as some editable installs need."""
        if package in self._imported - self._reserved - self._packages:
            return True  # the tests run that package anyway
        runs = os.path.islink(source) or re.search(rb"import[ \t]", _content(source))
        return self._may_install and not runs

    def _is_named(self, path: str) -> bool:
        short = "~" + path[len(self._home) :] if path.startswith(f"{self._home}/") else path
        if path not in self._instruction and short not in self._instruction:
            return False
        either = f"{re.escape(path)}|{re.escape(short)}"
        named = re.search(rf"(?<![\w/.!])({either})(?![\w/-]|\.\w)", self._instruction)
        return bool(named) and not re.fullmatch(_RUNNERS, os.path.basename(path))

    def _original(self, path: str) -> str | None:
        return next((root + path for root in self._originals if os.path.lexists(root + path)), None)

    def _listed(self, patterns: Any) -> set[str]:
        paths = (
            path for each in patterns for root in self._originals for path in glob(root + each)
        )
        return set(map(os.path.basename, paths))


def _package_name(name: str) -> str:
    """For a module, a package, or the files that record or link an installed one."""
    return re.split(r"[-.]", re.sub(r"^__editable__[._]|^_(?=.*\.pth$)", "", name))[0].lower()


def _content(path: str | None) -> bytes:
    if path is None or os.path.islink(path) or not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        content = file.read(_READ_BYTES)
    return content if len(content) < _READ_BYTES else b"import pytest11"  # too long to trust


def _libraries(path: str | None) -> dict[bytes, list[bytes]]:
    """The files that the loader's cache gives for each library. Empty if it cannot be read."""
    cache = _content(path)
    found: dict[bytes, list[bytes]] = {}
    try:
        count = struct.unpack_from("I", cache, 20)[0] if cache.startswith(_LOADER_CACHE) else 0
        for entry in range(count):
            starts = struct.unpack_from("4xII", cache, 48 + 24 * entry)
            name, file = (cache[start : cache.index(b"\0", start)] for start in starts)
            found.setdefault(name, []).append(file)
    except (struct.error, ValueError):
        return {}
    return found
