"""One inference server: what it is, what it holds, and single calls to it."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pentagym.core import jsonio
from pentagym.core.errors import InputError, RunError, describe
from pentagym.models.endpoint import errors
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.connection import Connection
from pentagym.models.endpoint.errors import CallError
from pentagym.models.endpoint.throttle import socket_allowance
from pentagym.models.servers.apis import KINDS, GenerateRequest, Generation, ServerKind

POLL_SECONDS = 1.0
_LISTING_SECONDS = 30.0
# Words, digits, white space and other scripts, which is where tokenizers differ.
_SAMPLE_TEXT = "The 12345 herons weren't there:\n\n    def f(x): return x**2  # naïve 東京 🙂"


class Routes:
    """A server's connections. Calls raise CallError. It can be pickled, and used after `close`."""

    def __init__(self, base_url: str, api_key: str | None, timeout: float) -> None:
        # Only some of the routes are under /v1.
        self.address = Address(base_url, api_key, "/v1")
        self.timeout = timeout
        self._open: dict[str, Connection] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}

    async def send(self, route: str, body: dict[str, Any] | None) -> bytes:
        if route not in self._open:
            socket_allowance()
            timeout = min(self.timeout, _LISTING_SECONDS) if body is None else self.timeout
            self._open[route] = Connection(self.address, route, timeout)
        return await self._open[route].send(None if body is None else jsonio.dumps(body))

    async def cards(self) -> list[dict[str, Any]]:
        data = await self.send("/v1/models", None)
        try:
            return [card | {"id": str(card["id"])} for card in jsonio.loads(data)["data"]]
        except (ValueError, LookupError, TypeError):
            raise errors.from_unusable(self.address, "it lists no models", data) from None

    async def close(self) -> None:
        while self._open:
            await self._open.popitem()[1].close()


@dataclass(frozen=True)
class Server:
    routes: Routes
    kind: ServerKind
    model: str
    """The server's name for the model."""
    context: int

    @classmethod
    async def find(
        cls, base_url: str, api_key: str | None, timeout: float, model: str | None = None
    ) -> Self:
        """Identify the server. `model` defaults to its first. Raises at once if it is down."""
        routes = Routes(base_url, api_key, timeout)
        where = f"The server at {routes.address.base_url}"
        try:
            cards = await routes.cards()
        except CallError as error:
            raise RunError(f"{where} gives no list of models: {error}") from None
        finally:
            await routes.close()
        first, names = cards[0] if cards else {}, [card["id"] for card in cards]
        kind = KINDS.get(str(first.get("owned_by")))
        context = first.get("max_model_len") or (first.get("meta") or {}).get("n_ctx")
        if kind is None or not isinstance(context, int):
            raise InputError(
                f"{where} is not vLLM, SGLang or llama.cpp, going by its /v1/models, so it cannot "
                "be asked for token ids. Give the server's own address, not a proxy's."
            )
        # llama.cpp names its one model after a file.
        if model is not None and model not in names and kind.trains:
            listed = routes.address.quote(", ".join(names))
            raise InputError(f"{where} does not serve {model!r}. It has: {listed}")
        name = model if model is not None and model in names else names[0]
        return cls(routes, kind, name, context - kind.reserved_tokens)

    def __str__(self) -> str:
        return f"{self.kind.name} at {self.routes.address.base_url}"

    async def names(self) -> set[str]:
        """The names of its model and its adapters."""
        return {card["id"] for card in await self.routes.cards()}

    async def wait_for(self, name: str) -> None:
        """Return once it is up and holds this model or adapter."""
        deadline = time.monotonic() + self.routes.timeout
        while True:
            try:
                if name in await self.names():
                    return
                cause = f"it does not hold {name}"
            except CallError as error:
                cause = str(error)
            if time.monotonic() >= deadline:
                raise self.lost(cause)
            await asyncio.sleep(POLL_SECONDS)

    def lost(self, cause: object) -> RunError:
        return RunError(
            f"{self} did not come back within {self.routes.timeout:g} s (--call-timeout): {cause}"
        )

    async def generate(self, request: GenerateRequest) -> Generation:
        data = await self.routes.send(self.kind.route, self.kind.write(request))
        try:
            return self.kind.read(jsonio.loads(data))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"the reply has another form ({describe(error)})"
            raise errors.from_unusable(self.routes.address, problem, data) from None

    async def load(self, name: str, folder: Path) -> None:
        body = {"lora_name": name, "lora_path": str(folder)}
        await self.routes.send(f"{self.kind.adapter_routes}/load_lora_adapter", body)

    async def unload(self, name: str) -> None:
        route = f"{self.kind.adapter_routes}/unload_lora_adapter"
        await self.routes.send(route, {"lora_name": name})

    async def check_tokenizer(self, tokenizer: Any, special_ids: frozenset[int]) -> None:
        """Ids mean nothing to a model with another vocabulary, and the server would not say so."""
        text = _SAMPLE_TEXT + tokenizer.decode(sorted(special_ids))
        body: dict[str, Any] = {"content": text, "add_special": False, "parse_special": True}
        if self.kind.trains:
            body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        data = await self.routes.send("/tokenize", body)
        try:
            theirs = jsonio.loads(data)["tokens"]
        except (ValueError, LookupError, TypeError):
            raise errors.from_unusable(self.routes.address, "it holds no tokens", data) from None
        if theirs != tokenizer.encode(text, add_special_tokens=False):
            raise RunError(
                f"{self} has another tokenizer than --model: the same text gives other ids. It "
                f"serves {self.routes.address.quote(self.model)!r}."
            )
