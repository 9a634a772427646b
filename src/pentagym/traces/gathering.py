"""The first pass of an import: read every row, and hand each trace to the joiner."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path

from pentagym.core.errors import InputError
from pentagym.rollout.call_types import Templates, system_text
from pentagym.rollout.progress import Progress, counting
from pentagym.traces import formats
from pentagym.traces.digests import digest, message_digest
from pentagym.traces.files import read_rows
from pentagym.traces.found import BAD_ROW, Found, Json, Piece, Place, Skip, Thread, Trace, cause_of
from pentagym.traces.gaps import Gaps
from pentagym.traces.joining import Joiner
from pentagym.traces.masking import mask_secrets
from pentagym.traces.schemas import Schemas
from pentagym.traces.scores import Scores
from pentagym.traces.spool import Spool

DUPLICATE = "a duplicate, which was imported once"

_MEGABYTE = 1_000_000


class Gatherer:
    def __init__(
        self, spool: Spool, gaps: Gaps, schemas: Schemas, scores: Scores, templates: Templates
    ) -> None:
        self._spool, self._gaps, self._schemas, self._scores = spool, gaps, schemas, scores
        self._templates, self._system = templates, ""
        self.joiner = Joiner(spool)
        self.formats: Counter[str] = Counter()

    def read(self, files: dict[Path, bool]) -> None:
        """`files` says of each whether it was named, and so must be in a known format."""
        sizes = {path: path.stat().st_size for path in files}
        before = shown = 0
        with Progress("Reading", sum(sizes.values()) // _MEGABYTE, lambda: "in MB") as progress:
            for path, named in files.items():
                for position in chain(self._read_file(path, named), [sizes[path]]):
                    while shown < (before + position) // _MEGABYTE:
                        shown += 1
                        progress.advance()
                before += sizes[path]
        self._assemble()

    def _assemble(self) -> None:
        groups, total = self._spool.groups(), self._spool.count_groups()
        for pieces in counting(groups, "Assembling", total, "traces"):
            first = next(pieces)
            try:
                found = list(first.assemble(piece.value for piece in chain([first], pieces)))
            except BAD_ROW as error:
                found = [Skip(first.group, cause_of(error))]
            self._take(found)

    def _read_file(self, path: Path, named: bool) -> Iterator[int]:
        """Yields how many bytes in it is, after each row."""
        memo: Json = {}
        known, problem = False, None
        with path.open("rb") as file:
            for row in read_rows(file, str(path)):
                for name, found in self._read_row(row, path, memo):
                    known = known or bool(name)
                    self._take(found)
                    if name:
                        self.formats[name] += 1
                    elif problem is None:
                        problem = _explained(row, found[0])
                if not file.closed:
                    yield file.tell()
        if problem and named and not known:
            raise InputError(problem)
        if not (known or problem):
            self._gaps.note("file", "no rows", str(path))

    def _read_row(
        self, row: tuple[str, object] | Skip, path: Path, memo: Json
    ) -> Iterable[tuple[str, list[Found]]]:
        if isinstance(row, Skip):
            return [("", [row])]
        place = Place(path, row[0], memo)
        found = list(formats.read_row(row[1], place))
        for note in place.notes:
            self._gaps.note("row", note, place.where)
        return found

    def _take(self, found: Iterable[Found]) -> None:
        for one in found:
            if isinstance(one, Skip):
                self._gaps.skip(one)
            elif isinstance(one, Piece):
                self._spool.add_piece(one)
            else:
                self._take_trace(one)

    def _take_trace(self, trace: Trace) -> None:
        if trace.id and trace.threads and self._spool.count("trace", trace.id, _content(trace)):
            self._gaps.note("row", DUPLICATE, trace.where)
            return
        self._scores.observe(trace)
        for thread in trace.threads:
            self._schemas.observe(thread)
            self._observe_type(thread)
        if trace.threads:
            self.joiner.add(trace)

    def _observe_type(self, thread: Thread) -> None:
        for call in thread.calls.values():
            self._templates.observe_name(call.name, call.model)
        system = system_text(takewhile(lambda m: m.role != "assistant", thread.messages))
        if system != self._system and self._templates.wants_prompts:
            self._system = system
            self._templates.observe_prompt(mask_secrets(system))


def _content(trace: Trace) -> int:
    """Test doubles and some proxies give every response the same id."""
    return digest(*(message_digest(m) for thread in trace.threads for m in thread.messages))


def _explained(row: tuple[str, object] | Skip, skip: Found) -> str:
    assert isinstance(skip, Skip)
    if skip.cause != formats.UNKNOWN or isinstance(row, Skip):
        return f"{skip.where}: {skip.cause}."
    keys = [key[:30] for key in row[1]][:12] if isinstance(row[1], dict) else []
    has = f"has the fields {', '.join(keys)}" if keys else "is not an object with fields"
    names = ", ".join(known.NAME for known in formats.FORMATS[:-1])
    return (
        f"{skip.where}: unknown format. The row {has}, and no list of messages. Known: {names}, "
        'and rows with a list such as [{"role": "user", "content": "..."}] under any key. For a '
        "table of inputs and replies, such as a classifier's, name those two columns prompt and "
        "completion; a column named system holds the instructions."
    )
