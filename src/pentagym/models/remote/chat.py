"""A served model as a chat model that is rendered here, exactly as a local one is."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pentagym.core.errors import InputError, RunError, require
from pentagym.models.faults import Fault
from pentagym.models.pretrained import read_tokenizer
from pentagym.models.remote.sampler import RemoteSampler
from pentagym.models.remote.server import Server
from pentagym.models.rendering import Renderer
from pentagym.models.token_model import TokenModel


class RemoteModel(TokenModel):
    def __init__(self, name: str, tokenizer: Any, stop_ids: Iterable[int], server: Server) -> None:
        self._tokenizer, self._server = tokenizer, server
        super().__init__(name, Renderer(tokenizer, stop_ids), RemoteSampler(server))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteModel, (self.name, self._tokenizer, self.renderer.stop_ids, self._server)

    def describe(self) -> dict[str, str]:
        return {"model": self.name, "base_url": self._server.routes.address.base_url}


def open_served(name: str, base_url: str, api_key: str | None, timeout: float) -> RemoteModel:
    """`name` gives the tokenizer and the chat template. The weights are the server's."""
    with ThreadPoolExecutor(1) as beside:  # a notebook's thread has an event loop already
        return beside.submit(asyncio.run, _open(name, base_url, api_key, timeout)).result()


async def _open(name: str, base_url: str, api_key: str | None, timeout: float) -> RemoteModel:
    server = await Server.find(base_url, api_key, timeout, name)
    tokenizer, stop_ids = _tokenizer_and_stops(name)
    model = RemoteModel(name, tokenizer, stop_ids, server)
    try:
        await server.check_tokenizer(tokenizer, model.renderer.stop_ids)
    except Fault as fault:
        raise RunError(f"The tokenizer of {server} cannot be checked: {fault}") from None
    finally:
        await model.close()
    return model


def _tokenizer_and_stops(name: str) -> tuple[Any, list[int]]:
    transformers = require("transformers", "train")
    try:
        tokenizer = read_tokenizer(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load a tokenizer for {name!r}. With --api tokens, --model is the Hugging Face "
            f"id or the folder of the model that is served. ({cause})"
        ) from None
    ends = None
    with suppress(OSError):  # not every model has a generation config
        ends = transformers.GenerationConfig.from_pretrained(name).eos_token_id
    return tokenizer, [ends] if isinstance(ends, int) else ends or []
