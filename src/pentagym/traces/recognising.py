"""Which of a live environment's tasks a logged conversation is of, going by the user's words."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.rollout.curation import Side
from pentagym.traces.masking import blank_contacts, mask_secrets


class Match(NamedTuple):
    side: Side
    id: str


class Recogniser:
    def __init__(self, sides: Mapping[Side, Iterable[Task]], *, contacts_masked: bool) -> None:
        self._contacts_masked = contacts_masked
        self._exact: dict[bytes, list[Match]] = defaultdict(list)
        self._masked: dict[bytes, list[Match]] = defaultdict(list)
        self._most_messages = 0
        for side, tasks in sides.items():
            for task in tasks:
                said = _said(task.messages)
                self._exact[_key(said)].append(Match(side, task.id))
                self._masked[self._masked_key(said)].append(Match(side, task.id))
                self._most_messages = max(self._most_messages, len(said))

    def matches(self, rollout: Rollout) -> list[Match]:
        """Several, if tasks open alike. Those that share most with the conversation are taken."""
        # A task's prompt may be a conversation, which goes on past where the logs' task ends.
        said = _said(rollout.messages)[: self._most_messages]
        openings = [_said(rollout.task.messages), *(said[: n + 1] for n in range(len(said)))]
        for opening in sorted(openings, key=len, reverse=True):
            if found := self._exact.get(_key(opening)):
                return found
            if found := self._masked.get(self._masked_key(opening)):
                return found
        return []

    def side_of(self, rollout: Rollout) -> Side:
        """If it could be of a held-out task, it is held out."""
        sides = {match.side for match in self.matches(rollout)}
        return "test" if "test" in sides else "validation" if "validation" in sides else "train"

    def _masked_key(self, said: Sequence[str]) -> bytes:
        """Importing masked the logs, but not the environment's tasks."""
        texts = map(mask_secrets, said)
        return _key(map(blank_contacts, texts) if self._contacts_masked else texts)


def _said(messages: Iterable[Message]) -> list[str]:
    return [message.content for message in messages if message.role == "user"]


def _key(said: Iterable[str]) -> bytes:
    words = " ".join(word for text in said for word in text.split())
    return hashlib.blake2b(words.encode(errors="surrogatepass"), digest_size=12).digest()
