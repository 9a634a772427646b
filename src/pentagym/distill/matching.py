"""Which of a live environment's tasks a logged conversation is of: by its id, or by its words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pentagym.analysis.digests import user_texts, words_digest
from pentagym.core.rollout import Rollout
from pentagym.core.task import Task
from pentagym.rollout.call_types import system_text
from pentagym.rollout.curation import Side
from pentagym.rollout.repeats import compare_ids, numbered_texts, user_text, words
from pentagym.rollout.stored import read_rollouts
from pentagym.traces.masking import blank_contacts, mask_secrets


class Match(NamedTuple):
    side: Side
    id: str


class Recogniser:
    def __init__(
        self,
        sides: Mapping[Side, Iterable[Task]],
        *,
        contacts_masked: bool,
        logs: Path | None = None,
    ) -> None:
        """With `logs`, ids that are numbers are checked against the text of all of them."""
        self._contacts_masked = contacts_masked
        self._exact: dict[bytes, list[Match]] = defaultdict(list)
        self._masked: dict[bytes, list[Match]] = defaultdict(list)
        self._by_id: dict[str, list[Match]] = defaultdict(list)
        self._systems: dict[Match, bytes] = {}
        self._most_messages = 0
        logged, ours = numbered_texts(read_rollouts(logs) if logs else ()), {}
        for side, tasks in sides.items():
            for task in tasks:
                self._add(task, Match(side, task.id))
                if task.id in logged:
                    ours[task.id] = user_text(task.messages)
        better, worse = compare_ids(logged, ours)
        self._same_numbering = better >= 3 * worse

    def matches(self, rollout: Rollout) -> list[Match]:
        """Several, if it could be of any of them."""
        by_text, by_id = self._by_text(rollout), self._by_id.get(rollout.task.id, [])
        if both := [match for match in by_id if match in by_text]:
            return both
        # A number may be only a position: the training and held-out tasks can each count from 0.
        if rollout.task.id.isdecimal() and (by_text or len(by_id) > 1 or not self._same_numbering):
            return by_text
        return by_id or by_text

    def side_of(self, rollout: Rollout) -> Side:
        """If it could be of a held-out task, it is held out."""
        sides = {match.side for match in self.matches(rollout)}
        return "test" if "test" in sides else "validation" if "validation" in sides else "train"

    def _add(self, task: Task, match: Match) -> None:
        said = user_texts(task.messages)
        self._exact[words_digest(said)].append(match)
        self._masked[self._masked_key(said)].append(match)
        self._by_id[task.id].append(match)
        self._systems[match] = words_digest([system_text(task.messages)])
        self._most_messages = max(self._most_messages, len(said))

    def _by_text(self, rollout: Rollout) -> list[Match]:
        """Of tasks that open alike, those that share most with the conversation are taken."""
        # A task's prompt may be a conversation, which goes on past where the logs' task ends.
        said = user_texts(rollout.messages)[: self._most_messages]
        openings = [user_texts(rollout.task.messages), *(said[: n + 1] for n in range(len(said)))]
        for opening in sorted(openings, key=len, reverse=True):
            found = self._exact.get(words_digest(opening))
            if found := found or self._masked.get(self._masked_key(opening)):
                system = words_digest([system_text(rollout.task.messages)])
                return [match for match in found if self._systems[match] == system] or found
        return []

    def _masked_key(self, said: Sequence[str]) -> bytes:
        """Importing masked the logs, but not the environment's tasks."""
        texts = map(mask_secrets, said)
        texts = map(blank_contacts, texts) if self._contacts_masked else texts
        return words_digest(word for text in texts for word in words(text))
