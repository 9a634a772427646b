"""Virtual environments for verifiers packages, made on first use."""

import hashlib
import importlib.util
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.harness.presets import installing

_NAME = re.compile(r"\s*([\w.-]+)\s*(\[[^\]]*\])?\s*([^;]*)")


def python_for(version: str, requires: Sequence[str]) -> Path:
    """A Python with that verifiers and these requirements, whichever verifiers they ask for."""
    wanted = requirements(version, requires)
    name = f"verifiers-{version}-{_digest(*wanted, sys.base_prefix)}"
    return installing.installed(name, partial(_make, wanted, name)) / "bin" / "python"


def requirements(version: str, requires: Sequence[str]) -> list[str]:
    # Without uv at hand, verifiers' harnesses would download an installer for it and run that.
    wanted = {f"verifiers=={version}", "uv"}
    for line in requires:
        name, extras, _ = split(line)
        if name == "pentagym":
            raise InputError("It depends on Pentagym, so run it directly: see `pentagym add`.")
        marker = "".join(line.partition(";")[1:])
        wanted.add(f"verifiers{extras}=={version}{marker}" if name == "verifiers" else line.strip())
    return sorted(wanted)


def split(requirement: str) -> tuple[str, str, str]:
    """Its name, its extras in brackets, and the versions that it allows."""
    found = _NAME.match(requirement)
    if not found or not found[1][0].isalnum():
        raise InputError(f"{requirement!r:.80} is not a requirement.")
    return re.sub(r"[-_.]+", "-", found[1].lower()), found[2] or "", found[3].strip(" ()")


def unpacked(requirement: str, revision: str = "") -> Path:
    """A folder with that package alone in it."""

    def unpack(folder: Path) -> None:
        _install(Path(sys.executable), ["--no-deps", f"--target={folder}"], [requirement])

    return installing.installed(f"verifiers-package-{_digest(requirement, revision)}", unpack)


def _make(wanted: list[str], name: str, folder: Path) -> None:
    installing.run([sys.executable, "-I", "-m", "venv", "--without-pip", folder])
    _install(folder / "bin" / "python", [], wanted)
    # The folder is about to get its name, and each command names the Python in it by its path.
    for command in (folder / "bin").iterdir():
        if not command.is_symlink() and command.is_file():
            with command.open("rb") as stream:
                script = stream.read() if stream.read(2) == b"#!" else b""
            if bytes(folder) in script:
                final = bytes(folder.with_name(name))
                command.write_bytes(b"#!" + script.replace(bytes(folder), final))


def _install(python: Path, options: list[str], wanted: list[str]) -> None:
    if importlib.util.find_spec("pip"):
        command = [sys.executable, "-m", "pip", "--python", str(python), "install"]
    elif shutil.which("uv"):
        command = ["uv", "pip", "install", f"--python={python}", "--compile-bytecode"]
    else:
        raise InputError("It takes pip or uv to install a verifiers package.")
    with tempfile.TemporaryDirectory() as work:
        # Whatever an index holds under our name is a stranger's.
        (never := Path(work, "never.txt")).write_text("pentagym<0\n")
        try:
            installing.run([*command, "--quiet", f"--constraint={never}", *options, "--", *wanted])
        except InputError as error:
            raise InputError(re.sub(r"(?<=://)[^/\s]*@", "", str(error))) from None


def _digest(*words: str) -> str:
    text = "\0".join([*words, sys.implementation.cache_tag])
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
