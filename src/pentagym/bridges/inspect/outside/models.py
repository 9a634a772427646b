"""Send each of Inspect's model calls to the gateway, as its rollout's policy or as the judge."""
# mypy: disable-error-code="import-not-found, misc"

import asyncio
import functools
import json
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import openai
from inspect_ai.log._samples import sample_active
from inspect_ai.model import GenerateConfig, Model, _model, get_model, modelapi
from inspect_ai.model._providers.openai_compatible import OpenAICompatibleAPI
from inspect_ai.util import LimitExceededError
from openai.types.chat import ChatCompletion

from ...pipes import explain
from . import outages
from .clocks import Clocks

Json = dict[str, Any]

_POLICY = "policy"
_TRIAL_CALLS = {True: 3, False: 30}
"""To the policy, and to other models, which may have much to say before its turn."""
_TRIAL_REPLY = {"role": "assistant", "content": "This is a trial."}

_scoring = ContextVar("scoring", default=False)


@dataclass
class Attempt:
    """One rollout. With no `url` it is a trial, whose calls get a fixed reply."""

    url: str | None
    keys: dict[str, str | None]
    done: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    others: dict[str, None] = field(default_factory=dict)
    """The models other than the policy that it has called."""
    graders: dict[str, None] = field(default_factory=dict)
    """Those of them that a scorer has called."""
    scoring_failed: bool = False
    outage: str | None = None
    """Kept here, since solvers and scorers often catch a model's errors."""
    ended_by_outage: bool = False
    """Whether the sample's error is one."""
    clocks: Clocks = field(default_factory=Clocks)
    interrupted: float = 0.0
    """The longest wait for a model that a limit cut short, in seconds."""
    requests: list[Json] = field(default_factory=list)
    """In a trial."""
    sent: Counter[int] = field(default_factory=Counter)


attempts: dict[tuple[str, int], Attempt] = {}
"""By sample id and epoch."""


def install(policy_roles: list[str]) -> Model:
    """Make every model that a task asks for one of ours, and return the policy."""
    provider, roles = modelapi("pentagym")(_Gateway), _model.model_roles

    class AnyRole:
        def get(self, role: str, default: None) -> Any:
            """Inspect gives an unassigned role to the model under evaluation."""
            if role in policy_roles:
                return policy
            return roles().get(role) or get_model(f"pentagym/the {role} role")

    _model.registry_find = lambda matches: [provider]
    _model.model_roles = AnyRole
    # A cached reply would be neither sampled nor recorded.
    _model.cache_fetch = _model.cache_store = lambda *given, **named: None
    outages.watch(_note_outage)
    policy = get_model(f"pentagym/{_POLICY}")
    _model.init_active_model(policy, GenerateConfig())
    return policy


def watched(scorer: Any) -> Any:
    """The scorer, with its calls kept from the policy even when a solver asks for a score."""

    @functools.wraps(scorer)
    async def score(state: Any, target: Any) -> Any:
        token = _scoring.set(True)
        try:
            return await scorer(state, target)
        except Exception:
            _attempt().scoring_failed |= sample_active().solve_has_ended
            raise
        finally:
            _scoring.reset(token)

    return score


class _Gateway(OpenAICompatibleAPI):
    """Inspect's own `openai-api` provider, with the address and key of the calling rollout."""

    def __init__(self, model_name: str, **ignored: Any) -> None:
        unset = {"base_url": "http://127.0.0.1", "api_key": "unset", "service": "pentagym"}
        super().__init__(model_name, stream=False, strict_tools=False, max_retries=0, **unset)

    def should_retry(self, ex: BaseException) -> bool:
        """Pentagym's own client has retried."""
        return False

    async def aclose(self) -> None:
        """One sample's `async with` must not close the client for the others."""

    async def _generate_completion(self, request: Json, config: Any) -> Any:
        attempt = _attempt()
        scoring = _scoring.get() or sample_active().solve_has_ended
        own = self.model_name == _POLICY and not scoring
        if not own:
            default = self.model_name == _POLICY
            name = "the default model, in a scorer" if default else self.model_name
            attempt.others[name] = None
            if scoring:
                attempt.graders[name] = None
        if (key := attempt.keys["policy" if own else "judge"]) is None:
            raise LimitExceededError("custom", value=0, limit=0, message="There is no judge.")
        given = {name: v for name, v in request.items() if not isinstance(v, openai.NotGiven)}
        del given["extra_headers"]
        body = given | given.pop("extra_body", {})
        body.pop("extra_body", None)
        if attempt.url is None:
            return _trial_reply(attempt, body, own, scoring)
        # The gateway takes a repeated request for a retry, where a solver wants another sample.
        attempt.sent[digest := hash(json.dumps(body))] += 1
        if own and attempt.sent[digest] > 1:
            body["user"] = f"sample-{attempt.sent[digest]}"
        return await self._post(attempt, key, body)

    async def _post(self, attempt: Attempt, key: str, body: Json) -> Any:
        options: Any = {"headers": {"Authorization": f"Bearer {key}"}, "timeout": None}
        url, started = f"{attempt.url}/chat/completions", attempt.clocks.now()
        try:
            with attempt.clocks.calling():
                post = self.client.post
                return await post(url, cast_to=ChatCompletion, body=body, options=options)
        except openai.APIError as error:
            if error.code != "context_length_exceeded":
                attempt.outage = attempt.outage or f"A model call failed: {explain(error)}"
            raise
        except asyncio.CancelledError:
            attempt.interrupted = max(attempt.interrupted, attempt.clocks.now() - started)
            raise


def _attempt() -> Attempt:
    if (active := sample_active()) is None:
        raise RuntimeError("It calls a model outside a sample, where there is no rollout.")
    return attempts[str(active.sample.id), active.epoch]


def _note_outage() -> None:
    active = sample_active()
    if attempt := active and attempts.get((str(active.sample.id), active.epoch)):
        attempt.ended_by_outage = True


def _trial_reply(attempt: Attempt, body: Json, own: bool, scoring: bool) -> Any:
    attempt.sent[own] += 1
    if attempt.sent[own] <= _TRIAL_CALLS[own]:
        attempt.requests.append(body)
    elif not scoring:  # an agent may go on until it gets an answer, and may catch errors
        sample_active().limit_exceeded(LimitExceededError("custom", value=0, limit=0))
    choice = {"index": 0, "message": _TRIAL_REPLY, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    labels = {"id": "trial", "created": 0, "model": "trial", "object": "chat.completion"}
    return ChatCompletion.model_validate(labels | {"choices": [choice], "usage": usage})
