"""Guards for another framework's server that is started here, with no sandbox."""

import re

from pentagym.core.errors import InputError
from pentagym.sandbox.backends.choice import unsafe_host

SECRET = re.compile(r"api_?key|(^|_)(key|token|secret|password)$", re.IGNORECASE)
"""The names of variables and settings that hold credentials."""

# Some of reasoning-gym's scorers evaluate the answer.
_RUNS_CODE = re.compile(
    r"^\s*(?:import|from) (subprocess|pty|smolagents|camel|docker|playwright|browsergym"
    r"|reasoning_gym|evalplus|openenv(?:_core|\.core)\.tools)\b"
    r"|^[^#\n\"']*(?<![.\w])(exec|eval|os\.system|asyncio\.create_subprocess_\w+)\(",
    re.MULTILINE,
)


class RunsCode(InputError):
    """The server may run what the model writes, which is safe only in a container."""


def check_runs_no_code(name: str, source: str, scheme: str) -> None:
    """It reads only the server's own source, so it cannot see all that a library does."""
    if (found := _RUNS_CODE.search(source)) and not unsafe_host():
        raise RunsCode(
            f"{name} may run what the model writes (it uses {found[1] or found[2]}), and would "
            f"have no sandbox here. Start it in a container and give {scheme}:URL, or set "
            "PENTAGYM_UNSAFE_HOST=1."
        )
