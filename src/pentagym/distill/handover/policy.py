"""Decide whether the small model's reply to one call is kept. Calibration and serving share it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from pentagym.core import jsonio
from pentagym.core.errors import InputError, describe
from pentagym.core.messages import Message, ToolSpec
from pentagym.core.rollout import Rollout, Turn
from pentagym.core.task import Task
from pentagym.distill.handover.prompts import TrainedPrompts, stable_hash
from pentagym.replay.prose import ProseRule
from pentagym.replay.replies import Path as ReplyPath
from pentagym.replay.replies import Reply, read_reply, texts_in
from pentagym.runs.logs import targets
from pentagym.system.files import atomic
from pentagym.traces.redact import blank_contacts

if TYPE_CHECKING:
    from pentagym.distill.handover.neighbours import Neighbours

POLICY_FILE = "handover.json"

NEW_INSTRUCTIONS = "a system prompt or tools that it was not trained on"
UNFAMILIAR = "a prompt unlike those that it was trained on"
BROKEN = "a broken or cut-off reply"
RESERVED = "a tool that is always deferred"
CONTACTS = "an e-mail address or phone number, which the logs had masked"
UNVERIFIED_PROSE = "prose, which no judge verified"
UNCERTIFIED = "a call type that is not certified"
UNSURE = "low confidence"

_SUPPORT_WEIGHT = 10.0
_SUREST = -1e-6  # a log-probability above this is rounding error


class Kind(NamedTuple):
    """The calls that share a threshold. Prose is less probable, word for word, than a choice."""

    call_type: str
    prose: bool

    def __str__(self) -> str:
        return self.call_type + " (prose)" * self.prose


class Placed(NamedTuple):
    call_type: str
    neighbours: "Neighbours"


class Rated(NamedTuple):
    kind: Kind
    confidence: float


@dataclass
class Policy:
    model: dict[str, str]
    """As `describe_local` gives it, but with the run's own `model` folder by that name."""
    max_tokens: int | None
    prose: ProseRule
    prompts: dict[str, TrainedPrompts]
    """By call type."""
    seen: set[int]
    """The conversations that this model or an earlier one was trained or chosen on."""
    margin: float
    judged: bool = False
    contacts_masked: bool = False
    """The logs had stand-ins, so nothing shows that it copies real addresses or numbers right."""
    always_defer: list[str] = field(default_factory=list)
    least_similarity: dict[str, float] = field(default_factory=dict)
    """By call type: how near the nearest training prompt must be."""
    thresholds: dict[Kind, float] = field(default_factory=dict)

    def place(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Placed | str:
        """The prompt's call type, or why the small model is not to answer it."""
        alike = [name for name, each in self.prompts.items() if each.describes(messages, tools)]
        found = (Placed(name, self.prompts[name].neighbours(messages)) for name in alike)
        placed = max(found, key=lambda each: each.neighbours.nearest, default=None)
        if placed is None:
            return NEW_INSTRUCTIONS
        far = placed.neighbours.nearest < self.least_similarity.get(placed.call_type, 0.0)
        return UNFAMILIAR if far or self.prompts[placed.call_type].exceeded_by(messages) else placed

    def takes(self, call_type: str) -> bool:
        return any(kind.call_type == call_type for kind in self.thresholds)

    def rate(self, placed: Placed, turn: Turn) -> Rated | str:
        """How sure the small model's turn is, or why it is deferred whatever the threshold."""
        reply = read_reply(turn.reply)
        if turn.tokens is None or _is_broken(turn, reply):
            return BROKEN
        if any(call.name in self.always_defer for call in reply.calls):
            return RESERVED
        if self.contacts_masked and any(blank_contacts(t) != t for _, t in texts_in(reply)):
            return CONTACTS
        prose = self.prose.find(reply, placed.call_type, turn)
        if prose and not self.judged:
            return UNVERIFIED_PROSE
        logprob = min(math.fsum(turn.tokens.logprobs), _SUREST)
        log_odds = logprob - math.log(-math.expm1(logprob))
        support = placed.neighbours.support(choice_of(reply, prose))
        return Rated(Kind(placed.call_type, bool(prose)), log_odds + _SUPPORT_WEIGHT * support)

    def reason_to_defer(self, rated: Rated | str) -> str | None:
        if isinstance(rated, str):
            return rated
        if rated.kind not in self.thresholds:
            return UNCERTIFIED
        return None if rated.confidence >= self.thresholds[rated.kind] else UNSURE

    def save(self, run: Path) -> None:
        stored = vars(self) | {
            "prose": self.prose.write(),
            "prompts": {name: each.write() for name, each in self.prompts.items()},
            "seen": sorted(self.seen),
            "thresholds": [[*kind, threshold] for kind, threshold in self.thresholds.items()],
        }
        with atomic(run / POLICY_FILE) as draft:
            draft.write_bytes(jsonio.dumps(stored))

    @classmethod
    def load(cls, run: Path) -> Self:
        try:
            policy = cls(**(stored := jsonio.loads((run / POLICY_FILE).read_bytes())))
            return replace(
                policy,
                prose=ProseRule.read(stored["prose"]),
                prompts={n: TrainedPrompts.read(each) for n, each in stored["prompts"].items()},
                seen=set(stored["seen"]),
                thresholds={Kind(name, prose): at for name, prose, at in stored["thresholds"]},
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{run / POLICY_FILE} cannot be read ({describe(error)}). The same `pentagym "
                "distill` command writes it again."
            ) from None


def run_with_policy(model: str | Path) -> Path | None:
    """The `distill` folder that `model` is, or is the kept model of."""
    path = Path(model).expanduser()
    folders = [path, path.parent] if path.name == "model" else [path]
    return next((folder.resolve() for folder in folders if (folder / POLICY_FILE).is_file()), None)


def choice_of(reply: Reply, prose: Sequence[ReplyPath]) -> int:
    """A hash of what a reply decides: its tools and labels, without prose, amounts or ids."""
    texts = [text for path, text in texts_in(reply) if path not in prose]
    whole = [reply.text] if not reply.calls and not prose else []
    labels = whole + [text for text in texts if not any(map(str.isdigit, text))]
    return stable_hash(json.dumps(sorted([*(call.name for call in reply.calls), *labels])))


def _is_broken(turn: Turn, reply: Reply) -> bool:
    unread = "<tool_call>" in reply.text or reply.text.startswith("{")
    [objection] = targets.objections(Rollout(Task(turn.inputs), turns=[turn]))
    return bool(objection) or unread or reply == Reply([], None, "")
