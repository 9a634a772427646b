"""Training on rollouts that inference servers sample."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pentagym.core.errors import InputError
from pentagym.system.threads import run_sync

if TYPE_CHECKING:
    from pentagym.models.servers.server import Server


def find_servers(
    base_urls: Sequence[str], api_key: str | None, timeout: float, *, full: bool, ray: bool | str
) -> "list[Server]":
    """None of this needs torch, so a mistake is reported at once."""
    if not base_urls:
        if ray:
            raise InputError(
                "A local model cannot be sent to Ray workers. Serve it with vLLM or SGLang, and "
                "use --base-url."
            )
        if api_key is not None:
            raise InputError("An API key needs --base-url, to say which server it is for.")
        return []
    if full:
        raise InputError("A running server is given new LoRA adapters only: leave out --full.")
    from pentagym.models.servers.server import Server

    servers = [run_sync(Server.find(url, api_key, timeout)) for url in base_urls]
    for at, server in enumerate(servers):
        if not server.kind.trains:
            raise InputError(
                f"{server} takes no new weights while it runs, so it is for evaluation only. "
                "Train with vLLM or SGLang, or without --base-url."
            )
        if str(server) in map(str, servers[:at]):
            raise InputError(f"{server} is given twice.")
    return servers
