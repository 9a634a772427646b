"""The kinds of model call in an agent's logs, such as its router's and its summariser's."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import takewhile
from statistics import median

from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout, Turn
from pentagym.runs.logs.conversations import per_turn_data

TYPES_KEY, COSTS_KEY = "call_types", "call_costs"
"""Keys of per-turn lists in a task's data, stored only where the turns alone would mislead."""

_PLAIN_WORD = re.compile(r"\W*([^\W\d_]+(?:['’/-][^\W\d_]+)*)\W*")
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_ID = re.compile(r"\d+|[\da-f]{8,}|(?:\D*\d){3}.*|(?=.{12})(?:\D*\d).*", re.IGNORECASE)
# A name made only of these says which client made the call, and not what it was for.
_CLIENT = re.compile(
    r"(?>completions?|generations?|generative|generate|responses?|messages?|requests?|"
    r"a?(?:chat|call|stream|create|invoke|completion|predict|responses)|async|client|llms?|"
    r"models?|text|content|object|parse|run|span|step|stage|turn|assistant|raw|gen|do|api|beta|"
    r"openai|open|azure|anthropic|claude|google|gemini|vertex|bedrock|converse|aws|groq|ollama|"
    r"mistral|cohere|together|fireworks|deepseek|router(?<=openrouter)|litellm|langchain|xai|ai|"
    r"gpt|mini|with|tools|fake|list|v\d|\d+o?)*"
)
_STOP_WORDS = frozenset(
    "a an and are as at be by following for from i in is it of on please that the this to we "  # noqa: SIM905
    "who will with you you're your".split()
)
_MAX_BRANCHES, _MAX_NAMES, _MAX_PROMPTS, _MAX_PROMPT_LENGTH = 12, 100, 500, 8000
_SHOWN = 20
_MEDIA_LENGTH = 4000  # as characters: providers bill about 1,000 tokens for a screenshot


@dataclass(frozen=True)
class CallType:
    name: str
    calls: int
    token_share: float
    cost_share: float | None
    """Its share of the logged cost, if there is one."""
    mean_score: float | None
    """Over the scored conversations that have such a call."""
    latency: float | None
    """The median, in seconds."""
    description: str
    """How its system prompt begins, or else its tools."""
    tokens_estimated: bool = False
    """Some calls have no logged usage, so their tokens were estimated from their length."""


def call_type(rollout: Rollout, index: int) -> str:
    """A turn's logged span or observation name, or else one for its system prompt and tools."""
    if stored := per_turn_data(rollout, TYPES_KEY):
        return str(stored[index])
    return _logged_name(rollout, index) or _prompt_name(*_prompt(rollout, index))


def turn_types(rollout: Rollout) -> list[str]:
    return [call_type(rollout, index) for index in range(len(rollout.turns))]


def turn_costs(rollout: Rollout) -> list[float | None]:
    """Each call's logged cost. Where only their sum is kept, they share it by their tokens."""
    if stored := per_turn_data(rollout, COSTS_KEY):
        return stored
    if rollout.cost is None:
        return [None] * len(rollout.turns)
    sizes = _turn_tokens(rollout)
    return [rollout.cost * size / sum(sizes) if size else None for size in sizes]


@lru_cache(maxsize=64)
def wording(text: str) -> tuple[str, ...]:
    """A text's words, without those that look like names, ids, numbers or dates."""
    kept = []
    for line in text.splitlines():
        opens = True
        for token in line.split():
            word = match[1] if (match := _PLAIN_WORD.fullmatch(token)) else ""
            if word and (opens or not word[0].isupper() or word[:2] in ("I", "I'")):
                kept.append(word.casefold())
            opens = token[-1] in ".!?" or (opens and not any(map(str.isalnum, token)))
    return tuple(kept)


def system_text(messages: Iterable[Message]) -> str:
    return "\n".join(message.content for message in messages if message.role == "system")


class Templates:
    """Learns which parts of an import's calls vary per call, and so do not define a type.

    Those are the rest of a system prompt from where it branches many ways, as with a retrieved
    document, and the calls' names if there are very many.
    """

    def __init__(self) -> None:
        self._prompts: set[tuple[str, ...]] = set()
        self._names: Counter[str] = Counter()
        self._prefixes: dict[tuple[str, ...], None] | None = None

    @property
    def wants_prompts(self) -> bool:
        return len(self._prompts) < _MAX_PROMPTS

    def observe_prompt(self, system: str) -> None:
        self._prompts.add(wording(system[:_MAX_PROMPT_LENGTH]))

    def observe_name(self, name: str | None, model: str | None) -> None:
        if name and len(self._names) <= _MAX_NAMES and (own := own_name(name, model)):
            self._names[own] += 1

    def types(self, rollout: Rollout) -> list[str]:
        if self._prefixes is None:
            self._prefixes = dict.fromkeys(_prefixes(list(self._prompts)))
        names = len(self._names)
        named = names <= _MAX_NAMES and names <= max(_MAX_BRANCHES, self._names.total() / 2)
        found = []
        for index in range(len(rollout.turns)):
            words, tools = _prompt(rollout, index)
            prefix = next((p for p in self._prefixes if words[: len(p)] == p), words)
            found.append((named and _logged_name(rollout, index)) or _prompt_name(prefix, tools))
        return found


class KnownTypes:
    """The types of one run's calls, to give another run's calls the same names.

    Each import names its own, and a smaller one may not see what varies in a prompt.
    """

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._by_prompt: dict[str, set[str]] = defaultdict(set)
        self._prefixes: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}

    def add(self, rollout: Rollout) -> None:
        for index, name in enumerate(turn_types(rollout)):
            words, tools = _prompt(rollout, index)
            self._by_prompt[whole := _prompt_name(words, tools)].add(name)
            if name == _logged_name(rollout, index):
                self._logged.add(name)
            elif name != whole:
                pairs = zip(words, self._prefixes.get(name, (words,))[0], strict=False)
                shared = takewhile(lambda pair: pair[0] == pair[1], pairs)
                self._prefixes[name] = tuple(word for word, _ in shared), tools

    def renamed(self, rollout: Rollout) -> Rollout:
        own = turn_types(rollout)
        types = [self._find(rollout, index) or name for index, name in enumerate(own)]
        if types == own:
            return rollout
        data = {**rollout.task.data, TYPES_KEY: types}
        return replace(rollout, task=replace(rollout.task, data=data))

    def _find(self, rollout: Rollout, index: int) -> str | None:
        if (logged := _logged_name(rollout, index)) in self._logged:
            return logged
        words, tools = _prompt(rollout, index)
        names = self._by_prompt.get(_prompt_name(words, tools)) or {
            name
            for name, prefix in self._prefixes.items()
            if (words[: len(prefix[0])], tools) == prefix
        }
        names = names - self._logged if logged else names
        return next(iter(names)) if len(names) == 1 else None


def _prefixes(prompts: list[tuple[str, ...]]) -> Iterable[tuple[str, ...]]:
    pending = [(prompts, 0)]
    while pending:
        alike, depth = pending.pop()
        branches = defaultdict(list)
        for words in alike:
            branches[words[depth : depth + 1]].append(words)
        if len(branches) > _MAX_BRANCHES:
            yield alike[0][:depth]
        else:
            pending += [(rest, depth + 1) for rest in branches.values() if len(rest) > 1]


def _logged_name(rollout: Rollout, index: int) -> str:
    """A reply that is known only from a later call's history is of that call's type."""
    turns = rollout.turns
    turn = next((turns[n] for n in range(index, len(turns)) if not turns[n].from_history), None)
    return own_name(turn.name, turn.model) if turn and turn.name else ""


@lru_cache(maxsize=1024)
def own_name(name: str, model: str | None) -> str:
    """The name without ids, safe for a command line. Empty if it names only a client or model."""
    name = _UUID.sub("", name)
    parts = re.findall(r"([\W_]*)([^\W_]+)", name)
    kept = [(separator, word) for separator, word in parts if not _ID.fullmatch(word)]
    of_model = re.findall(r"[^\W_]+", (model or "").casefold())
    rest = "".join(word.casefold() for _, word in kept if word.casefold() not in of_model)
    if _CLIENT.fullmatch(rest) or re.match(r"(chat|text_completion|generate_content) \S*\d", name):
        return ""
    joined = "".join(
        (separator if separator in ("", "_", ".") else "-") + word for separator, word in kept
    )
    return joined.strip("-_.")[:60]


def _prompt(rollout: Rollout, index: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Inferred tools are left out, as they differ between two imports of one agent's logs."""
    tools = {tool.name for tool in rollout.turns[index].tools} - set(rollout.inferred_tools)
    opening = rollout.branch(index)[0].inputs
    # A call that opens with an image needs another kind of model than one that does not.
    kinds = {f"+{item.kind}" for message in opening for _, item in message.media}
    return wording(system_text(opening)[:_MAX_PROMPT_LENGTH]), (*sorted(tools), *sorted(kinds))


@lru_cache(maxsize=64)
def _prompt_name(words: tuple[str, ...], tools: tuple[str, ...]) -> str:
    if not words and not tools:
        return "default"
    keywords = [word for word in words if word not in _STOP_WORDS][:3] or [*tools[:1]] or ["prompt"]
    label = re.sub(r"\W+", "-", "-".join(keywords).replace("'", ""))[:32].strip("-")
    key = " ".join([*words, "|", *tools]).encode(errors="replace")
    return f"{label}-{hashlib.sha256(key).hexdigest()[:4]}"


@dataclass
class _Sums:
    description: str
    calls: int = 0
    tokens: int = 0
    estimated: bool = False
    cost: float = 0.0
    score: float = 0.0
    scored: int = 0
    seconds: list[float] = field(default_factory=list)


def breakdown(rollouts: Iterable[Rollout]) -> list[CallType]:
    """The types with the most tokens come first. Replies known only from history do not count."""
    sums: dict[str, _Sums] = {}
    for rollout in rollouts:
        _add(rollout, sums)
    tokens, cost = sum(s.tokens for s in sums.values()), sum(s.cost for s in sums.values())
    return [
        CallType(
            name,
            each.calls,
            each.tokens / tokens,
            each.cost / cost if cost else None,
            each.score / each.scored if each.scored else None,
            median(each.seconds) if each.seconds else None,
            each.description,
            each.estimated,
        )
        for name, each in sorted(sums.items(), key=lambda entry: -entry[1].tokens)
    ]


def breakdown_lines(types: Sequence[CallType]) -> list[str]:
    """A line for each of the largest types."""
    lines = []
    for kind in types[:_SHOWN]:
        facts = [
            f"{kind.calls:,} call{'s' * (kind.calls != 1)}",
            f"{'about ' * kind.tokens_estimated}{kind.token_share:.0%} of tokens",
            kind.cost_share is not None and f"{kind.cost_share:.0%} of cost",
            kind.mean_score is not None and f"mean score {kind.mean_score:.2f}",
            kind.latency is not None and f"median {kind.latency:.2f} s",
        ]
        about = kind.description and f" ({kind.description})"
        lines.append(f"{kind.name}: {', '.join(fact for fact in facts if fact)}{about}")
    if rest := types[_SHOWN:]:
        lines.append(f"and {len(rest):,} more, with {sum(kind.calls for kind in rest):,} calls")
    return lines


def _add(rollout: Rollout, sums: dict[str, _Sums]) -> None:
    present = set()
    facts = zip(rollout.turns, _turn_tokens(rollout), turn_costs(rollout), strict=True)
    for index, (turn, tokens, cost) in enumerate(facts):
        if turn.from_history:
            continue
        if (name := call_type(rollout, index)) not in sums:
            sums[name] = _Sums(_description(rollout.branch(index)))
        each = sums[name]
        each.calls += 1
        each.tokens += tokens
        each.cost += cost or 0.0
        each.estimated |= turn.usage is None
        each.seconds += [] if turn.seconds is None else [turn.seconds]
        present.add(name)
    if rollout.reward is not None:
        for name in present:
            sums[name].score += rollout.reward
            sums[name].scored += 1


def _turn_tokens(rollout: Rollout) -> list[int]:
    """Each turn's logged token count, or else one per four characters of history and reply."""
    lengths: dict[int | None, int] = {None: 0}
    sizes = []
    for index, turn in enumerate(rollout.turns):
        lengths[index] = lengths[turn.parent] + sum(map(_length, (*turn.inputs, turn.reply)))
        logged = turn.usage and turn.usage.prompt_tokens + turn.usage.completion_tokens
        sizes.append(0 if turn.from_history else logged or 1 + lengths[index] // 4)
    return sizes


def _length(message: Message) -> int:
    calls = sum(len(call.name + call.arguments) for call in message.tool_calls)
    return len(message.content) + calls + _MEDIA_LENGTH * len(message.media)


def _description(branch: list[Turn]) -> str:
    if system := " ".join(system_text(branch[0].inputs)[:400].split()):
        return f'"{system[:50]}{"..." * (len(system) > 50)}"'
    names = [tool.name for tool in branch[-1].tools]
    return f"tools {', '.join(names[:3])}{', ...' * (len(names) > 3)}" if names else ""
