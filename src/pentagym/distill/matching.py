"""Which of a live environment's tasks a logged conversation is of, going by the user's words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pentagym.analysis.digests import user_texts, words_digest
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
                said = user_texts(task.messages)
                self._exact[words_digest(said)].append(Match(side, task.id))
                self._masked[self._masked_key(said)].append(Match(side, task.id))
                self._most_messages = max(self._most_messages, len(said))

    def matches(self, rollout: Rollout) -> list[Match]:
        """Several, if tasks open alike. Those that share most with the conversation are taken."""
        # A task's prompt may be a conversation, which goes on past where the logs' task ends.
        said = user_texts(rollout.messages)[: self._most_messages]
        openings = [user_texts(rollout.task.messages), *(said[: n + 1] for n in range(len(said)))]
        for opening in sorted(openings, key=len, reverse=True):
            if found := self._exact.get(words_digest(opening)):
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
        return words_digest(map(blank_contacts, texts) if self._contacts_masked else texts)
