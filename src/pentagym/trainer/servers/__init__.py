"""Training on rollouts that inference servers sample. Start with `source`."""

from typing import TYPE_CHECKING

from pentagym.core.errors import InputError
from pentagym.system.threads import run_sync
from pentagym.trainer.settings import ServerOptions

if TYPE_CHECKING:
    from pentagym.models.servers.server import Server


def find_servers(options: ServerOptions, timeout: float, *, full: bool) -> "list[Server]":
    """This runs before the model is loaded, so that a mistake is reported at once."""
    if not options.base_urls:
        if options.ray:
            raise InputError(
                "A local model cannot be sent to Ray workers. Serve it with vLLM or SGLang, and "
                "use --base-url."
            )
        if options.api_key is not None:
            raise InputError("An API key needs --base-url, to say which server it is for.")
        return []
    if full:
        raise InputError("A running server is given new LoRA adapters only: leave out --full.")
    from pentagym.models.servers.server import Server

    servers = [run_sync(Server.find(url, options.api_key, timeout)) for url in options.base_urls]
    for at, server in enumerate(servers):
        if not server.kind.trains:
            raise InputError(
                f"{server} takes no new weights while it runs, so it is for evaluation only. "
                "Train with vLLM or SGLang, or without --base-url."
            )
        if str(server) in map(str, servers[:at]):
            raise InputError(f"{server} is given twice.")
    return servers
