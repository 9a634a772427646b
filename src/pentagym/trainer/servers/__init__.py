"""Training on rollouts that inference servers sample. Start with `source`."""

from typing import TYPE_CHECKING

from pentagym.core.errors import InputError
from pentagym.core.settings import ServerOptions
from pentagym.system.threads import run_sync

if TYPE_CHECKING:
    from pentagym.models.servers.server import Server


def check_server_options(options: ServerOptions, *, full: bool) -> None:
    if options.urls and full:
        raise InputError("A running server is given new LoRA adapters only: leave out --full.")
    if options.ray and not options.urls:
        raise InputError(
            "A local model cannot be sent to Ray workers. Serve it with vLLM or SGLang, and "
            "use --base-url."
        )
    if options.api_key is not None and not options.urls:
        raise InputError("An API key needs --base-url, to say which server it is for.")


def find_servers(options: ServerOptions, timeout: float, *, full: bool) -> "list[Server]":
    """This runs before the model is loaded, so that a mistake is reported at once."""
    check_server_options(options, full=full)
    if not options.urls:
        return []
    from pentagym.models.servers.server import Server

    servers = [run_sync(Server.find(url, options.api_key, timeout)) for url in options.urls]
    for at, server in enumerate(servers):
        if not server.kind.trains:
            raise InputError(
                f"{server} takes no new weights while it runs, so it is for evaluation only. "
                "Train with vLLM or SGLang, or without --base-url."
            )
        if str(server) in map(str, servers[:at]):
            raise InputError(f"{server} is given twice.")
    return servers
