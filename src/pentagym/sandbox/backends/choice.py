"""Choose a back end that works on this machine."""

import asyncio
import logging
import os
import sys
import threading
from dataclasses import dataclass

from pentagym.core.errors import InputError
from pentagym.sandbox.backends.bubblewrap import Bubblewrap
from pentagym.sandbox.backends.container import DEFAULT_IMAGE, Container
from pentagym.sandbox.launch import ENVIRONMENT, Backend, Launch, Settings

_working: dict[tuple[Backend, ...], Backend] = {}
_probing = threading.Lock()


@dataclass(frozen=True)
class Host:
    """No sandbox at all: a temporary folder, and limits on time and output only."""

    kind = "host"

    def problem(self) -> str | None:
        if os.name != "posix":
            return "it needs Linux or macOS"
        logging.getLogger("pentagym").warning(
            "PENTAGYM_UNSAFE_HOST=1: the model's code runs on this machine as you, with your "
            "files and network, and with no limit on memory, processes or disk."
        )
        return None

    def launch(self, settings: Settings) -> Launch:
        path = os.environ.get("PATH", os.defpath)
        return Launch([sys.executable], {**ENVIRONMENT, "PATH": path})


async def choose(image: str | None) -> Backend:
    candidates = _candidates(image or os.environ.get("PENTAGYM_SANDBOX_IMAGE"))
    known = _working.get(tuple(candidates.values()))
    return known or await asyncio.to_thread(_first_working, candidates)


def unsafe_host() -> bool:
    """Whether the user lets a model's code run on this machine with no protection."""
    return os.environ.get("PENTAGYM_UNSAFE_HOST") == "1"


def _candidates(image: str | None) -> dict[str, Backend]:
    if unsafe_host():
        return {"host": Host()}
    found: dict[str, Backend] = {} if image else {"bubblewrap": Bubblewrap()}
    found |= {engine: Container(engine, image or DEFAULT_IMAGE) for engine in ("podman", "docker")}
    wanted = os.environ.get("PENTAGYM_SANDBOX")
    if wanted and wanted not in found:
        purpose = f" for the image {image}" if image else ""
        raise InputError(
            f"PENTAGYM_SANDBOX is {wanted!r}, but{purpose} must be one of: {', '.join(found)}."
        )
    return {wanted: found[wanted]} if wanted else found


def _first_working(candidates: dict[str, Backend]) -> Backend:
    key, problems = tuple(candidates.values()), []
    with _probing:
        if key in _working:
            return _working[key]
        for name, backend in candidates.items():
            if (problem := backend.problem()) is None:
                _working[key] = backend
                return backend
            problems.append(f"{name}: {problem}.")
    raise InputError(
        f"There is no sandbox to run the model's code in. {' '.join(problems)} To run it on this "
        "machine with no protection, pass --unsafe-host or set PENTAGYM_UNSAFE_HOST=1."
    )
