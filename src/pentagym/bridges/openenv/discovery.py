"""What an OpenEnv server says of itself over HTTP: its action schema and its tasks."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp

from pentagym.core import jsonio
from pentagym.core.errors import InputError, RunError, describe
from pentagym.models.address import Address

_SECONDS = 300.0  # counting a split can mean that the server downloads it
_ABSENT = (400, 404, 405, 426, 501)  # a bare websocket server gives 400 or 426 for any other page


class Split(NamedTuple):
    name: str
    for_training: bool
    size: int


class Offer(NamedTuple):
    action: dict[str, Any]
    splits: list[Split]
    """Empty where it has no task API."""


async def discover(address: Address, *, with_tasks: bool) -> Offer:
    timeout = aiohttp.ClientTimeout(total=_SECONDS, connect=30)
    async with aiohttp.ClientSession(headers=address.headers, timeout=timeout) as http:
        match await _get(http, address, "/schema"):
            case {"action": dict(action)}:
                return Offer(action, await _splits(http, address) if with_tasks else [])
    raise InputError(f"{address.base_url} is not an OpenEnv server: it has no action in /schema.")


async def _splits(http: aiohttp.ClientSession, address: Address) -> list[Split]:
    names = await _get(http, address, "/list_environments")
    if not (isinstance(names, list) and names):
        return []
    path, found = f"/{quote(str(names[0]), safe='')}", []
    listed = await _get(http, address, f"{path}/splits")
    for split in listed if isinstance(listed, list) else []:
        name = split.get("name") if isinstance(split, dict) else None
        if not name or (size := await _size(http, address, path, name)) is None:
            raise RunError(
                f"{address.base_url} lists a split, but does not count its tasks. To use seeds "
                "instead, pass --arg seeds=N."
            )
        found.append(Split(str(name), split.get("type") == "train", size))
    return [split for split in found if split.size > 0]


async def _size(http: aiohttp.ClientSession, address: Address, path: str, name: Any) -> int | None:
    """Each method of the task API is optional."""
    match await _get(http, address, f"{path}/num_tasks", {"split": name}):
        case {"num_tasks": int(size)}:
            return size
    match await _get(http, address, f"{path}/tasks", {"split": name}):
        case {"tasks": list(tasks)}:
            return len(tasks)
    return None


async def _get(
    http: aiohttp.ClientSession, address: Address, path: str, body: dict[str, Any] | None = None
) -> Any:
    """None if there is no such page."""
    method, server = "GET" if body is None else "POST", f"OpenEnv server at {address.base_url}"
    try:
        async with http.request(
            method, address.url(path), json=body, proxy=address.proxy()
        ) as response:
            status, content = response.status, await response.read()
    except (aiohttp.ClientError, OSError) as error:
        raise RunError(f"Cannot reach the {server}: {address.quote(describe(error))}") from None
    if status in (401, 403):
        raise InputError(
            f"The {server} refused the request (HTTP {status}). If it needs a token, put that in "
            "an environment variable and pass --arg key_env=NAME."
        )
    if status >= 400 and status not in _ABSENT:
        said = address.quote(content.decode(errors="replace"))
        raise RunError(f"The {server} answered {path} with HTTP {status}: {said}")
    with suppress(ValueError):
        return jsonio.loads(content) if status == 200 else None
    return None
