"""A chat model that serves a hand-over: the small model where it is sure, else the user's model."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

from pentagym.core import defaults, secrets
from pentagym.core.dialects.base import Controls
from pentagym.core.errors import InputError, LimitReached, ModelFailure, describe
from pentagym.core.messages import Message
from pentagym.core.rollout import Turn
from pentagym.distill.handover.audit import Audit
from pentagym.distill.handover.policy import (
    NEW_INSTRUCTIONS,
    UNCERTIFIED,
    UNFAMILIAR,
    Policy,
    Rated,
    run_with_policy,
)
from pentagym.distill.handover.prompts import nearly, stable_hash
from pentagym.distill.handover.thresholds import Call
from pentagym.models.open import describe_model, open_model
from pentagym.models.protocols import (
    WHOLE_CONTEXT,
    ChatModel,
    Completion,
    HttpRequest,
    HttpResponse,
    Request,
    Sampling,
    Sink,
)
from pentagym.models.token_model import TokenModel
from pentagym.replay.replies import compare_replies, read_reply
from pentagym.runs.logs.call_types import system_text
from pentagym.system import threads
from pentagym.system.progress import waiting

log = logging.getLogger("pentagym")

FAILED = "a failure of the small model"
UNREADABLE = "content that the small model cannot take"
BUSY = "a small model that was too busy"
RULED_OUT = "a reply that the request's tool choice or stop sequences rule out"

_SMALL_TIMEOUT = 30.0
_AUDIT_TIMEOUT = 60.0
_MOST_AT_ONCE = 256


class _Kept(NamedTuple):
    completion: Completion
    rated: Rated


class Router(ChatModel):
    """Serves the hand-over that `distill` certified in `run`. `fallback` is the logged model.

    With `shadow`, the fallback answers every call, and the small model is compared afterwards.
    `audit` is the share of the small model's calls that the fallback answers too, to check them.
    """

    def __init__(
        self, run: str | Path, fallback: ChatModel, *, shadow: bool = False, audit: float = 0.0
    ) -> None:
        if not isinstance(fallback, ChatModel):
            raise InputError(
                f"The fallback is a chat model, such as an Endpoint, not {fallback!r}."
            )
        if not 0 <= audit <= 1:
            raise InputError(f"--audit is a share from 0 to 1, not {audit}.")
        if (folder := run_with_policy(run)) is None:
            raise InputError(
                f"{run} holds no hand-over. Give the --out folder of a `pentagym distill` that has "
                "finished, and that ran without --env."
            )
        self._run, self._policy = folder, Policy.load(folder)
        self._audit = Audit(self._policy, folder)
        self.fallback, self._shadow, self._audited_share = fallback, shadow, audit
        self._small = _open_small(folder, self._policy)
        self._dropped = isinstance(self._small, TokenModel) and self._small.renderer.dropped_system
        self._random, self._under_way = Random(), 0
        self._comparisons: set[asyncio.Task[None]] = set()
        if not self._policy.thresholds:
            log.warning("No call type is certified in %s, so the fallback takes every call.", run)

    @property
    def api(self) -> str | None:
        return self.fallback.api

    @property
    def native_controls(self) -> bool:
        return self.fallback.native_controls

    def describe(self) -> dict[str, str]:
        policy, other = self._policy, self.fallback.describe()
        state = str([policy.model, policy.always_defer, sorted(policy.thresholds.items())])
        own = {"model": f"{self._run.name}+{other['model']}", "handover": f"{stable_hash(state):x}"}
        return other if self._shadow else other | own

    def summary(self) -> str:
        """The calls so far: how many the small model took, how they agreed, and why not more."""
        return self._audit.summary(shadow=self._shadow)

    async def complete(self, request: Request) -> Completion:
        if self._shadow:
            answer = await self._ask_fallback(request)
            self._comparisons.add(task := asyncio.create_task(self._follow(request, answer)))
            task.add_done_callback(self._comparisons.discard)
            return answer
        if (kept := await self._try_small(request)) is None:
            return await self._ask_fallback(request)
        if self._random.random() >= self._audited_share:
            return kept.completion
        # The agent gets the answer that was paid for, and the recording gets a label.
        try:
            async with asyncio.timeout(_AUDIT_TIMEOUT):
                answer = await self._ask_fallback(replace(request, sink=None))
            if answer.unsupported:  # such as a stream that ends in an error
                raise ModelFailure(answer.unsupported)
        except Exception as error:
            log.warning("An audit failed: %s", secrets.redact_text(describe(error)))
            return kept.completion
        self._compare(request, kept, answer)
        return replace(answer, weight=1 / self._audited_share)

    async def count_tokens(self, request: Request) -> int:
        return await self.fallback.count_tokens(request)

    async def forward(self, request: HttpRequest, sink: Sink) -> HttpResponse | None:
        return await self.fallback.forward(request, sink)

    async def close(self) -> None:
        await asyncio.gather(*self._comparisons)
        await self._small.close()
        await self.fallback.close()

    async def _ask_fallback(self, request: Request) -> Completion:
        """Token ids are dropped, as the conversation's next turn may go to the other model."""
        answer = await self.fallback.complete(request)
        return replace(answer, tokens=None, model=answer.model or self.fallback.describe()["model"])

    async def _follow(self, request: Request, answer: Completion) -> None:
        if kept := await self._try_small(request):
            self._compare(request, kept, answer)

    async def _try_small(self, request: Request) -> _Kept | None:
        self._under_way += 1
        try:
            outcome = await self._ask_small(request)
        except LimitReached:
            outcome = UNFAMILIAR
        except Exception as error:
            log.warning("The small model failed: %s", secrets.redact_text(describe(error)))
            outcome = FAILED
        finally:
            self._under_way -= 1
        self._audit.count(outcome if isinstance(outcome, str) else None)
        return None if isinstance(outcome, str) else outcome

    async def _ask_small(self, request: Request) -> _Kept | str:
        """As in calibration, it is greedy, rendered afresh, and held only to a response format."""
        policy, messages, tools = self._policy, tuple(request.messages), tuple(request.tools)
        if request.unsupported or messages[-1].role == "assistant":  # a prefill, to be continued
            return UNREADABLE
        if self._dropped and nearly(system_text(messages), self._dropped):
            return NEW_INSTRUCTIONS  # it would be shown a prompt that it was trained without
        if self._under_way > _MOST_AT_ONCE:
            return BUSY
        if any(message.media for message in messages):  # decoding would hold up the event loop
            placed = await threads.call(policy.place, messages, tools)
        else:
            placed = policy.place(messages, tools)
        if isinstance(placed, str):
            return placed
        if not policy.takes(placed.call_type):
            return UNCERTIFIED
        limit = min(
            request.sampling.max_tokens or WHOLE_CONTEXT, policy.max_tokens or WHOLE_CONTEXT
        )
        controls = Controls(json_format=request.controls.json_format)
        own = Request(messages, tools, Sampling(limit, 0.0), controls=controls)
        async with asyncio.timeout(_SMALL_TIMEOUT):
            found = await self._small.complete(own)
        turn = Turn(None, messages, found.reply, tools, found.stop, tokens=found.tokens)
        if isinstance(rated := policy.rate(placed, turn), str):
            return rated
        if not _obeys(found.reply, request.controls):
            return RULED_OUT
        return policy.reason_to_defer(rated) or _Kept(
            replace(found, tokens=None, small=True), rated
        )

    def _compare(self, request: Request, kept: _Kept, answer: Completion) -> None:
        """By the rule of calibration. No judge runs here, so judged prose may be reworded."""
        if answer.unsupported or answer.stop != "end":
            return
        kind, tools = kept.rated.kind, tuple(request.tools)
        turn = Turn(None, tuple(request.messages), answer.reply, tools)
        theirs, ours = read_reply(answer.reply), read_reply(kept.completion.reply)
        prose = self._policy.prose.find(theirs, kind.call_type, turn)
        found = compare_replies(theirs, ours, prose, tools)
        agrees = not found.wrong and (self._policy.judged or not found.reworded)
        self._audit.add(kind, Call(_opening(turn.inputs), kept.rated.confidence, agrees))


def _obeys(reply: Message, controls: Controls) -> bool:
    names = [call.name for call in reply.tool_calls]
    return (
        controls.tool_choice != ("none" if names else "required")
        and all(controls.tool_name in (None, name) for name in names)
        and (controls.parallel_calls or len(names) < 2)
        and not any(stop in reply.content for stop in controls.stop)
    )


def _open_small(run: Path, policy: Policy) -> ChatModel:
    name = str(run / "model") if policy.model["model"] == "model" else policy.model["model"]
    if describe_model(name).get("model_weights") != policy.model.get("model_weights"):
        raise InputError(
            f"{name} is not the model that the hand-over was calibrated for. The same `pentagym "
            "distill` command calibrates it again."
        )
    with waiting(f"Loading {name}"):
        arguments = policy.model.get("template_args")
        size = int(policy.model.get("image_size", 0)) or None
        return open_model(
            name, None, None, defaults.CALL_TIMEOUT, template_args=arguments, image_size=size
        )


def _opening(messages: tuple[Message, ...]) -> str:
    """A name for the conversation, whose calls are not independent."""
    return str(hash(next((m.parts for m in messages if m.role == "user"), "")))
