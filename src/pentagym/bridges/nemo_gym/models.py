"""The models that a server or an agent of Gym's calls through the gateway, during one rollout."""

from dataclasses import dataclass, replace

from pentagym.bridges.nemo_gym import prompts
from pentagym.bridges.nemo_gym.transcript import without_thinking, write_response
from pentagym.core import jsonio
from pentagym.core.dialects import responses
from pentagym.core.errors import LimitReached
from pentagym.core.messages import Message
from pentagym.core.rollout import Turn, Usage
from pentagym.harness.agents.calls import AgentCalls
from pentagym.models.protocols import ChatModel, Completion, HttpResponse, Request
from pentagym.models.thinking import unless_refused


@dataclass(frozen=True)
class Judge(ChatModel):
    """Its tokens are added to a rollout's."""

    model: ChatModel
    used: dict[str, Usage]

    @property
    def api(self) -> str | None:
        return self.model.api

    def describe(self) -> dict[str, str]:
        return self.model.describe()

    async def complete(self, request: Request) -> Completion:
        completion, name = await self.model.complete(request), self.describe()["model"]
        if completion.usage is not None:
            self.used[name] = self.used.get(name, Usage(0, 0)) + completion.usage
        return _as_in_gym(unless_refused(completion))

    async def close(self) -> None:
        """The judge is shared, and outlives this rollout."""


class Policy(AgentCalls):
    """Answers /v1/responses as Gym's model server does: past a limit, with an empty reply."""

    async def complete(self, request: Request) -> Completion:
        try:
            given = await super().complete(_as_gym_sends(request))
        except LimitReached:
            given = Completion(Message("assistant"), "token_limit")
        turn = Turn(None, (), given.reply, tuple(request.tools), stop=given.stop, usage=given.usage)
        body = jsonio.dumps(write_response([turn], (), tokens=False))
        response = HttpResponse(200, {"content-type": "application/json"}, body)
        return replace(given, response=response)


def _as_gym_sends(request: Request) -> Request:
    original = request.original
    if original is None or request.unsupported or not original.path.endswith(responses.PATH):
        return request
    controls = prompts.as_sent(request.controls)
    # Two requests may give one prompt, and the second must not be taken for a retry.
    hints = {**controls.hints, "nemo_gym": {"bytes": len(original.body)}}
    messages = prompts.read_messages(jsonio.loads(original.body))
    return replace(
        request, messages=messages, controls=replace(controls, hints=hints), original=None
    )


def _as_in_gym(completion: Completion) -> Completion:
    reply = without_thinking(completion.reply)
    unchanged = reply is completion.reply
    return completion if unchanged else replace(completion, reply=reply, response=None)
