"""Start a Ray that stays on this machine, or join a cluster. Ray's quirks are kept in this file."""

import json
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pentagym.core.errors import InputError, RunError, describe, require

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address becomes 127.0.0.1
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
}
_ORIGINALS = "PENTAGYM_RAY_ORIGINALS"
_CONNECT_SECONDS = 5
# Ray puts sockets some 70 bytes below its folder, and their paths may have 103.
_LONGEST_TEMP_FOLDER = 16


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the program already has is used, and left open."""
    with _variables({"RAY_USAGE_STATS_ENABLED": "0"}):
        ray = require("ray", "ray")
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "local", "auto", current):
            raise InputError(f"This program is connected to the Ray at {current}, not {address}.")
        yield
        return
    # Given "local", Ray would start an instance in its own way.
    with local_ray() if address is None or address == "local" else _joined(address):
        yield


@contextmanager
def local_ray(cpus: int | None = None) -> Iterator[None]:
    """A Ray that uses only loopback. It is gone afterwards, with its logs."""
    ray = require("ray", "ray")
    parent = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMP_FOLDER else None
    with ExitStack() as stack:
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="pgray", dir=parent, ignore_cleanup_errors=True)
        )
        _prepare_home(Path(scratch))
        _forget_token(ray)
        stack.callback(_forget_token, ray)
        # Ray read its variable for this on import, which may have been long ago.
        constants = ray._private.ray_constants  # noqa: SLF001
        stack.enter_context(_replaced(constants, "ENABLE_RAY_CLUSTER", False))
        stack.callback(ray.shutdown)
        try:
            with _variables(_local_variables(scratch)):
                _init(ray, "local", num_cpus=cpus, include_dashboard=False, _temp_dir=scratch)
        except Exception as error:
            raise RunError(f"Ray did not start: {_first_line(error)}") from None
        yield


def restore_variables() -> None:
    """In a worker of a local Ray: give users' code the HOME and variables that it expects."""
    _set_variables(json.loads(os.environ.pop(_ORIGINALS, "{}")))


@contextmanager
def _joined(address: str) -> Iterator[None]:
    ray = require("ray", "ray")
    if address != "auto":
        _check_reachable(address)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            # The second is the number of attempts, each of some seconds. By default it is 20.
            with _variables(
                {"RAY_USAGE_STATS_ENABLED": "0", "RAY_gcs_server_port_wait_time_s": "2"}
            ):
                _init(ray, address)
        except Exception as error:
            raise InputError(f"Cannot join the Ray at {address}: {_first_line(error)}") from None
        yield


def _check_reachable(address: str) -> None:
    """Ray itself keeps trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or parts.netloc != address:
        raise InputError(f"--ray takes the head node's HOST:PORT, or auto, not {address!r}.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot reach a Ray cluster at {address}: {describe(error)}") from None


def _init(ray: Any, address: str, **options: Any) -> None:
    # Ray would record our command line, where a base URL may hold a password.
    with _replaced(ray._private.utils, "get_entrypoint_name", lambda: "pentagym"):  # noqa: SLF001
        ray.init(address, logging_level=logging.ERROR, **options)


def _prepare_home(home: Path) -> None:
    # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    # Ray would make one itself, and announce it on standard output.
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))


def _forget_token(ray: Any) -> None:
    """Ray keeps the first token that it reads, and each HOME has its own. Older Rays have none."""
    if loader := getattr(ray._raylet, "AuthenticationTokenLoader", None):  # noqa: SLF001
        loader.instance().reset_cache()


def _local_variables(home: str) -> dict[str, str]:
    # Packages installed with `pip --user` are found by way of HOME.
    changed = _QUIET | {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
    originals = {name: os.environ.get(name) for name in changed if not name.startswith("RAY_")}
    return changed | {_ORIGINALS: json.dumps(originals)}


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    _set_variables(values)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _first_line(error: Exception) -> str:
    return describe(error).partition("\n")[0]
