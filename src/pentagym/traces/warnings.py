"""What the logs lack, and the rows that were skipped, gathered into warnings."""

import re
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from pentagym.core import jsonio, secrets
from pentagym.core.messages import Message
from pentagym.core.rollout import Rollout
from pentagym.runs.logs.targets import CUT, HIDDEN, MEDIA_MARKS
from pentagym.runs.masking import mask_secrets
from pentagym.system.files import atomic
from pentagym.traces.records import Skip

DUPLICATE = "a duplicate, which was imported once"

_SKIPPED_FILE = "skipped.jsonl"
_SHOWN_PLACES, _MOST_CAUSES = 3, 40
# A place is a path, then perhaps a line or a row, then perhaps an id, which may hold a slash.
_FOLDERS = re.compile(r"^.*?[/\\](?=[^/\\]*(, \w+ \d|$))")


class ImportWarnings:
    def __init__(self) -> None:
        self.skipped = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._places: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._skips = tempfile.TemporaryFile()  # noqa: SIM115

    def skip(self, skip: Skip) -> None:
        self.skipped += 1
        where, cause = mask_secrets(skip.where), mask_secrets(skip.cause)
        self._skips.write(secrets.redact(jsonio.dumps({"where": where, "cause": cause})) + b"\n")
        self.note("skipped", cause, where)

    def note(self, unit: str, what: str, where: str, count: int = 1) -> None:
        key = unit, what
        if key not in self._counts and len(self._counts) >= _MOST_CAUSES:
            key = unit, "other causes"
        if count:
            self._counts[key] += count
            if len(places := self._places[key]) < (_SHOWN_PLACES if unit == "skipped" else 1):
                places.append(where)

    def inspect(self, rollout: Rollout) -> None:
        for what in dict.fromkeys(_lacks(rollout)):
            self.note("conversation", what, rollout.source or "")

    def messages(self) -> list[str]:
        ordered = sorted(self._counts.items(), key=lambda e: (e[0][0] != "skipped", -e[1]))
        return [mask_secrets(self._warning(*key, count)) for key, count in ordered]

    def save(self, folder: Path) -> None:
        if self.skipped:
            self._skips.seek(0)
            with atomic(folder / _SKIPPED_FILE) as draft, draft.open("wb") as file:
                shutil.copyfileobj(self._skips, file)

    def close(self) -> None:
        self._skips.close()

    def _warning(self, unit: str, what: str, count: int) -> str:
        places = self._places[unit, what]
        counted = f"{count:,} {unit}{'' if count == 1 or unit == 'skipped' else 's'}"
        more = "; and more" if count > len(places) else ""
        return f"{counted}: {what}. At {'; '.join(places)}{more}."


def without_folders(warning: str) -> str:
    """The same warning for a report that may be shared: each place names only its file."""
    what, at, places = warning.partition(". At ")
    return what + at + "; ".join(_FOLDERS.sub("", place) for place in places.split("; "))


def _lacks(rollout: Rollout) -> Iterator[str]:
    turns = rollout.turns
    if not any(m.role == "system" for turn in turns for m in turn.inputs):
        yield "no system prompt"
    if rollout.inferred_tools:
        yield "no tool schemas, so they were inferred from calls. --tools gives the real ones"
    for turn in turns:
        if not {call.name for call in turn.reply.tool_calls} <= {tool.name for tool in turn.tools}:
            yield "a call to a tool that has no schema"
        if turn.stop != "end":
            yield "a reply was cut off at the token limit"
        elif not (turn.reply.content or turn.reply.tool_calls):
            yield "an empty reply"
        reply = None if turn.parent is None else turns[turn.parent].reply
        yield from _unpaired(reply, turn.inputs)
        yield from _markers((*turn.inputs, turn.reply))
    for leaf in rollout.leaves():
        yield from _unpaired(turns[leaf].reply, rollout.tail if leaf == len(turns) - 1 else ())
    yield from _markers(rollout.tail)


def _unpaired(reply: Message | None, messages: tuple[Message, ...]) -> Iterator[str]:
    waiting = len(reply.tool_calls) if reply else 0
    for message in (*messages, Message("assistant")):
        if message.role == "assistant":
            if waiting:
                yield "an unanswered tool call"
            waiting = len(message.tool_calls)
        elif message.role == "tool" and waiting:
            waiting -= 1
        elif message.role == "tool":
            yield "a tool's result without its call"


def _markers(messages: tuple[Message, ...]) -> Iterator[str]:
    texts = [text for m in messages for text in (m.content, *(c.arguments for c in m.tool_calls))]
    joined = "\n".join(texts)
    if any(marker in joined for marker in CUT):
        yield "text that the logger truncated"
    if any(marker in joined for marker in HIDDEN):
        yield "text that the logger redacted"
    if any(marker in joined for marker in MEDIA_MARKS):
        yield (
            "media of which only a mark is kept, such as a URL, a reference, a video or a damaged "
            "image. The replies that saw it are not trained on"
        )
    if any(message.media for message in messages):
        yield "images or other media, which masking does not cover. --drop-media leaves them out"
