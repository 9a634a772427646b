"""Which logged conversations are repeats of one task, and so belong on one side of a split.

A task is what the user first asks for, whatever the case, the punctuation and the system prompt.
Where that says too little, what follows it counts too, and lastly the system prompt.
"""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, TypeVar

from pentagym.core.messages import Message, text_with_hashes
from pentagym.core.rollout import Rollout
from pentagym.runs.logs.call_types import call_type, wording
from pentagym.runs.logs.conversations import has_logged_id, without_clock

T = TypeVar("T")

_WORD = re.compile(r"-?\d+(?:[.,]\d+)*|\w+|(?<=\s)-(?=\s)|[^\w\s.,!?;:'\"’“”…¿¡。，！？、-]")
_PLEASANTRIES = frozenset(
    "hi hii hello hey heya hiya howdy yo hola bonjour salut hallo ciao olá oi привет 你好 您好 "  # noqa: SIM905
    "こんにちは good morning afternoon evening day there greetings how are you help / start "
    "thanks thank thx ok okay great bye goodbye that s all no nope yes please".split()
)
_MAX_STEPS = 64
_SHORT_OPENING = 12
_MANY = 10
_COMPARED_IDS, _COMPARED_TEXT = 200, 2000


class _Conversation(NamedTuple):
    position: int
    of_test: bool
    id: str | None
    """The logged id of its task."""
    kind: str
    """Its call type, which tells an agent from the router or classifier beside it."""
    steps: tuple[int, ...]
    """Digests of what the user and the tools said, without pleasantries."""
    vague: bool
    """It opens with a short line, which the agent has to ask about."""
    system: int
    wording: int
    """A digest of the system prompt without its names, ids and dates."""
    reply: int


class Repeats:
    """Call `add` with every conversation, and then `task_ids` for the task of each."""

    def __init__(self) -> None:
        self._ids: list[str] = []
        self._samples: list[int] = []
        self._conversations: list[_Conversation] = []
        self._copies: list[tuple[int, int]] = []

    def add(self, rollout: Rollout, *, of_test: bool = False, id_prefix: str = "") -> None:
        """`id_prefix` separates the logged ids of files that were numbered independently."""
        position, messages = len(self._ids), rollout.messages
        steps = [_digest(said) for m in messages if (said := _step(m))]
        system = "\n".join(text_with_hashes(m) for m in messages if m.role == "system")
        reply = next((m for m in messages if m.role == "assistant"), Message("assistant"))
        id = id_prefix + rollout.task.id if has_logged_id(rollout.task) else None
        self._ids.append(id or rollout.task.id)
        self._samples.append(rollout.sample)
        self._conversations.append(
            _Conversation(
                position,
                of_test,
                id,
                call_type(rollout, 0) if rollout.turns else "",
                tuple(steps[:_MAX_STEPS]),
                _is_vague(messages),
                *_system_digests(system),
                _digest(words(_text(reply))),
            )
        )
        if steps:  # whatever their ids, conversations that are the same throughout are one task
            replies = (_text(m) for m in messages if m.role == "assistant")
            self._copies.append(
                (
                    _digest([*steps, *replies, rollout.task.answer, _system_digests(system)[0]]),
                    position,
                )
            )

    def task_ids(self) -> list[str]:
        """One id per conversation, in the order of `add`. A task keeps its lowest original id."""
        roots = list(range(len(self._ids)))

        def root(at: int) -> int:
            while roots[at] != at:
                roots[at] = roots[roots[at]]
                at = roots[at]
            return at

        for group in self._groups():
            for position in group[1:]:
                roots[root(position)] = root(group[0])
        names, taken = [""] * len(roots), Counter[str]()
        # Not by position, as rescoring may store the same conversations in another order.
        order = sorted(range(len(roots)), key=lambda at: (self._ids[at], self._samples[at]))
        for task in _grouped(order, root):
            name = self._ids[task[0]]
            taken[name] += 1
            for position in task:
                names[position] = name if taken[name] == 1 else f"{name}-{taken[name]}"
        return names

    def _groups(self) -> Iterator[list[int]]:
        everything = self._conversations
        for task in _grouped((each for each in everything if each.id), lambda each: each.id):
            yield [each.position for each in task]
        for copies in _grouped(self._copies, lambda copy: copy[0]):
            yield [position for _, position in copies]
        if _ids_decide(everything):
            return
        sizes = Counter(each.kind for each in everything)
        for alike in _grouped(everything, lambda each: each.steps[:1]):
            for task in _tasks(alike, 1, sizes):
                yield from ([each.position for each in same] for same in _split_by_ids(task))


def _ids_decide(conversations: list[_Conversation]) -> bool:
    """Ids tell tasks apart only within one file, and only from others that have an id."""
    files = {each.of_test for each in conversations}
    return len(files) < 2 and all(each.id for each in conversations)


def _split_by_ids(alike: list[_Conversation]) -> Iterator[list[_Conversation]]:
    """Of conversations whose texts match, yield the groups that their ids do not separate."""
    parts: Iterable[list[_Conversation]] = [alike]
    if len({each.id for each in alike}) >= _MANY:  # so many ids show that the opening says little
        yield [each for each in alike if not each.id]
        parts = _grouped(alike, lambda each: (each.steps, each.reply))
    yield from (part for part in parts if not _ids_decide(part))


def _tasks(
    alike: list[_Conversation], depth: int, sizes: Counter[str]
) -> Iterator[list[_Conversation]]:
    """Divide conversations whose first `depth` steps are the same."""
    share = len(alike) / sum(sizes[kind] for kind in {each.kind for each in alike})
    endings = len({each.steps[depth:] for each in alike})
    vague = depth == 1 and 2 * sum(each.vague for each in alike) > len(alike)
    if endings > 1 and (vague or (endings >= _MANY and share > 0.5)):
        # A stock opening, or examples in the prompt: the task comes after it.
        for rest in _grouped(alike, lambda each: each.steps[depth : depth + 1]):
            yield from _tasks(rest, depth + 1, sizes)
        return
    varied = len({each.reply for each in alike}) > 1
    if varied and (not alike[0].steps or len(alike) == sizes.total()):
        yield from _grouped(alike, lambda each: each.system)
    elif varied and len(alike) >= _MANY and share >= 0.2:
        # The user's message is a fixed instruction, and the input is in the system prompt.
        yield from _grouped(alike, lambda each: each.system if share > 0.9 else each.wording)
    else:
        yield alike


def words(text: str) -> list[str]:
    """A text's words, without case or sentence punctuation. Signs and operators stay."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def compare_ids(ours: Mapping[str, str], theirs: Mapping[str, str]) -> tuple[int, int]:
    """Whether two numberings of tasks are the same one, going by each id's text.

    Returns for how many shared ids the two texts are more alike than those of neighbouring ids,
    and for how many they are less alike. With unrelated numberings, the two are about equal.
    """
    shared = list(islice((id for id in ours if id in theirs), _COMPARED_IDS))
    others = [id for id in islice(theirs, 2) if len(shared) == 1 and id not in shared]
    better = worse = 0
    for id, neighbour in zip(shared, [*shared[1:], *others, *shared[:1]], strict=False):
        gain = _similarity(ours[id], theirs[id]) - _similarity(ours[id], theirs[neighbour])
        better, worse = better + (gain > 0), worse + (gain < 0)
    return better, worse


def numbered_texts(rollouts: Iterable[Rollout]) -> dict[str, str]:
    """What the user says in each task whose logged id is a number, and so may be a position."""
    return {
        rollout.task.id: user_text(rollout.messages)
        for rollout in rollouts
        if rollout.task.id.isdecimal() and has_logged_id(rollout.task)
    }


def user_text(messages: Iterable[Message]) -> str:
    return " ".join(text_with_hashes(m) for m in messages if m.role == "user")[:_COMPARED_TEXT]


def _similarity(one: str, other: str) -> float:
    first, second = set(words(one)), set(words(other))
    return len(first & second) / (len(first | second) or 1)


def _step(message: Message) -> list[str]:
    if message.role != "user":
        return [text_with_hashes(message)] if message.role == "tool" else []
    said = words(text_with_hashes(message))
    return [] if _PLEASANTRIES.issuperset(said) else said


def _is_vague(messages: Sequence[Message]) -> bool:
    steps = list(islice((at for at, message in enumerate(messages) if _step(message)), 2))
    if len(steps) < 2 or messages[steps[1]].role != "user":
        return False
    opening = text_with_hashes(messages[steps[0]])
    answer = " ".join(map(_text, messages[steps[0] + 1 : steps[1]]))
    # Names and numbers are what `wording` drops, and a line that has some is specific.
    plain = len(wording(opening)) == len(opening.split()) <= _SHORT_OPENING
    return plain and "?" in answer and " else" not in answer


@lru_cache(maxsize=64)
def _system_digests(system: str) -> tuple[int, int]:
    return _digest(words(without_clock(system))), _digest(wording(system))


def _text(message: Message) -> str:
    return " ".join(
        [text_with_hashes(message), *(f"{c.name} {c.arguments}" for c in message.tool_calls)]
    )


def _digest(parts: Iterable[object]) -> int:
    text = " ".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()
