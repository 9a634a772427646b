"""Open what a user passes as `model`, for the policy, a judge or a simulated user."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pentagym.core import defaults
from pentagym.core.errors import InputError, unknown
from pentagym.core.settings import check_count, check_not_negative
from pentagym.core.template_args import TemplateArgs, read_template_args
from pentagym.models.endpoint.fields import read_extra_body
from pentagym.models.endpoint.model import Api, Endpoint
from pentagym.models.pretrained import describe_local, local_name
from pentagym.models.protocols import ChatModel
from pentagym.models.tinker.folder import is_tinker_model, read_weights
from pentagym.system import threads
from pentagym.system.clock import queued

Access = Api | Literal["tokens"]
"""The API to use at a base URL. `tokens` renders here, and sends ids to an inference server."""

_ACCESSES = (*get_args(Api), "tokens")


def open_model(
    model: str | Path | ChatModel,
    base_url: str | None,
    api_key: str | None,
    timeout: float,
    api: Access = "chat",
    extra_body: Mapping[str, Any] | str | None = None,
    template_args: TemplateArgs = None,
    image_size: int | None = None,
) -> ChatModel:
    arguments = read_template_args(template_args)
    if api not in _ACCESSES:
        raise InputError(unknown("api", api, _ACCESSES))
    if api != "chat" and base_url is None:
        raise InputError("--api needs --base-url, to say which endpoint speaks it.")
    if extra_body is not None and (base_url is None or api == "tokens"):
        raise InputError("--extra-body needs --base-url, with an API other than tokens.")
    if image_size and (base_url or not isinstance(model, str | Path) or is_tinker_model(model)):
        raise InputError("--image-size is for a local model's name or folder.")
    if not isinstance(model, str | Path):
        if not isinstance(model, ChatModel):
            raise InputError(f"The model must be a name, a folder or a chat model, not {model!r}.")
        if base_url is not None:
            raise InputError("base_url goes with a model's name, not with a model object.")
        if arguments:
            raise InputError("template_args goes with a model's name, not with a model object.")
        return model
    if base_url is not None:
        if api == "tokens":
            from pentagym.models.servers.model import open_served

            return open_served(str(model), base_url, api_key, timeout, template_args)
        if arguments:
            extra_body = _with_template_kwargs(extra_body, arguments, api)
        return Endpoint(
            str(model), base_url, api=api, api_key=api_key, timeout=timeout, extra_body=extra_body
        )
    if api_key is not None:
        raise InputError("An API key needs --base-url, to say which endpoint it is for.")
    if is_tinker_model(model):
        from pentagym.models.tinker.model import TinkerModel

        return TinkerModel(model, timeout, template_args)
    from pentagym.models.local.model import LocalModel

    return LocalModel(model, template_args=template_args, image_size=image_size)


def describe_model(model: str | Path) -> dict[str, str]:
    """The `model` and `model_weights` that its `describe` would give, without opening it."""
    name = local_name(model)
    return read_weights(name).describe(name) if is_tinker_model(name) else describe_local(name)


def _with_template_kwargs(
    extra_body: Mapping[str, Any] | str | None, arguments: dict[str, Any], api: Api
) -> dict[str, Any]:
    if api != "chat":
        raise InputError(
            f"The {api} API has no template arguments. Set the provider's own field for reasoning "
            "with --extra-body."
        )
    if "chat_template_kwargs" in (body := read_extra_body(extra_body)):
        raise InputError("Give --template-args or chat_template_kwargs in --extra-body, not both.")
    return body | {"chat_template_kwargs": arguments}


# By name, so that their holders share one copy of the weights, and can be pickled.
_local: dict[str, ChatModel] = {}
_loading = threading.Lock()


@dataclass(frozen=True)
class SideModel:
    """A judge's or simulated user's model, with its sampling settings."""

    model: str | Path | ChatModel
    """A local model's name is loaded on first use."""
    max_tokens: int
    temperature: float | None

    def __post_init__(self) -> None:
        check_count(max_tokens=self.max_tokens)
        check_not_negative(temperature=self.temperature)
        if not isinstance(self.model, str | Path | ChatModel) or self.model == "":
            raise InputError(
                "A judge or a simulated user is a chat model or a local model's name, not "
                f"{self.model!r}."
            )

    async def opened(self) -> ChatModel:
        if not isinstance(self.model, str | Path):
            return self.model
        with queued():
            return _local.get(str(self.model)) or await threads.call(_open, str(self.model))

    async def close(self) -> None:
        model = self.model
        opened = _local.pop(str(model), None) if isinstance(model, str | Path) else model
        if opened is not None:
            await opened.close()


def _open(name: str) -> ChatModel:
    with _loading:
        if name not in _local:
            _local[name] = open_model(name, None, None, defaults.CALL_TIMEOUT)
        return _local[name]
