"""Gym's data rows as tasks: finding their files, and filling in a `prompt_config`."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from pentagym.bridges.nemo_gym import prompts
from pentagym.bridges.nemo_gym.config import Lacks, Refused, read_yaml
from pentagym.core import jsonio
from pentagym.core.dialects import base, responses
from pentagym.core.dialects.base import ApiRequest, Json
from pentagym.core.errors import InputError
from pentagym.core.media import Audio
from pentagym.core.messages import Message
from pentagym.core.task import Task
from pentagym.system import readers
from pentagym.tasks.formats import json_text
from pentagym.tasks.loaders import as_source
from pentagym.tasks.rows import NEMO_GYM_REQUEST, Located, Row, check_no_media, read_prompt
from pentagym.tasks.source import TaskSource

_HELD_OUT = ("validation", "benchmark")


def read_request(row: Mapping[str, Any]) -> tuple[tuple[Message, ...], ApiRequest]:
    """The prompt, which is empty where the server gives it, and the rest of the request.

    Raises ValueError if the model would not get all that it gets in Gym.
    """
    raw = base.required(row, NEMO_GYM_REQUEST, dict)
    metadata = dict(base.optional(raw, "metadata", dict) or {})
    audio = metadata.pop("audio_data", None)
    raw = raw | {"metadata": metadata or None}
    check_no_media(raw)
    request = responses.read_request(
        raw | {"input": "A stand-in."} if raw.get("input") == [] else raw
    )
    messages, controls = tuple(prompts.read_messages(raw)), request.controls
    if _json_field(metadata, "extra_body"):
        raise ValueError("metadata.extra_body is not supported")
    if template_args := _json_field(metadata, "chat_template_kwargs"):
        hints = {**controls.hints, "chat": {"chat_template_kwargs": template_args}}
        controls = replace(controls, hints=hints)
    request = replace(request, controls=prompts.as_sent(controls))
    return _with_audio(messages, Audio.from_url(audio)) if audio else messages, request


def _with_audio(messages: tuple[Message, ...], audio: Audio) -> tuple[Message, ...]:
    """Gym's model server puts it at the start of the last user message."""
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if not users:
        return (*messages, Message.of("user", audio))
    last = messages[at := users[-1]]
    return (*messages[:at], last.with_parts([audio, *last.parts]), *messages[at + 1 :])


def _json_field(metadata: Json, name: str) -> Any:
    return jsonio.loads(base.optional(metadata, name, str) or "{}")


@dataclass(frozen=True)
class Datasets:
    """The data sets in an agent's config. A path starts at the first of `roots` that has it."""

    name: str
    entries: Sequence[Json] = ()
    roots: Sequence[Path] = ()
    agents: Sequence[str] = ()
    """The names that the one agent has."""

    def splits(self) -> tuple[TaskSource, TaskSource | None]:
        """The training and the held-out rows. The examples stand in for missing training rows."""
        train, held_out = self._on_disk("train"), self._on_disk(*_HELD_OUT)
        if train:
            tasks = self._source(train)
        elif examples := self._on_disk("example"):
            tasks = self._source(examples, examples=True)
        else:
            tasks = TaskSource(self.name, self._none)
        return tasks, self._source(held_out) if held_out else None

    def check_first_rows(self) -> None:
        """So that a refusal need not wait for the server to be installed."""
        for entry in self._on_disk("train", "example", *_HELD_OUT):
            next(iter(self._source([entry])), None)

    def given(self, path: str | Path) -> TaskSource:
        """A file of the user's. Rows with no prompt get the config's template, if it has one."""
        templates = {each["prompt_config"] for each in self.entries if each.get("prompt_config")}
        if (not templates and not _is_blank(path)) or (len(templates) > 1 and _has_prompts(path)):
            source = as_source(path, Path.cwd())
            return replace(source, read=partial(_checked, source, self.agents))
        if len(templates) > 1:
            raise InputError(
                f"{self.name} has several prompt templates, so it is not known which one {path} "
                "needs. Apply one with `gym dataset render`, and give the result instead."
            )
        entry = {
            "jsonl_fpath": Path(path).expanduser().absolute(),
            "prompt_config": next(iter(templates), None),
        }
        return replace(self._source([entry]), name=str(path))

    def _find(self, path: Any) -> Path | None:
        return next((root / str(path) for root in self.roots if (root / str(path)).is_file()), None)

    def _on_disk(self, *types: str) -> list[Json]:
        of_type = [each for each in self.entries if each.get("type") in types]
        return [each for each in of_type if self._find(each.get("jsonl_fpath"))]

    def _source(self, entries: list[Json], *, examples: bool = False) -> TaskSource:
        name = ", ".join(str(each["jsonl_fpath"]) for each in entries)
        return TaskSource(name, partial(self._read, entries, examples))

    def _read(self, entries: list[Json], examples: bool, base: Path | None) -> Iterator[Located]:
        if examples:
            _warn_of_examples(self.name)
        for entry in entries:
            path = self._find(entry["jsonl_fpath"]) or Path(entry["jsonl_fpath"])
            template = self._template(entry.get("prompt_config"))
            rows = ((row.where, _task(row, template)) for row in _lines(path))
            yield from _of_one_agent(rows, self.agents)

    def _template(self, path: str | None) -> dict[str, str] | None:
        if not path:
            return None
        if (found := self._find(path)) is None:
            raise InputError(f"The prompt_config of {self.name}, {path}, is not on this machine.")
        try:
            raw = read_yaml(found.read_bytes())
            system, user = base.optional(raw, "system", str), base.required(raw, "user", str)
        except (ValueError, AttributeError) as error:
            raise InputError(f"{found} is not a prompt_config: {error}") from None
        return base.present({"system": system, "user": user})

    def _none(self, base: Path | None) -> Iterator[Located]:
        files = ", ".join(str(each.get("jsonl_fpath")) for each in self.entries)
        missing = [e for e in self.entries if not self._find(e.get("jsonl_fpath"))]
        advice = "Give its data rows with --tasks FILE, or with --arg tasks=FILE."
        if not missing:
            raise InputError(f"{self.name} holds no {'training ' * bool(files)}tasks. {advice}")
        benchmark = any(each.get("type") == "benchmark" for each in missing)
        command = (
            f"gym eval prepare --benchmark {self.name}" if benchmark else "gym dataset download"
        )
        raise Lacks(
            f"The rows of {self.name} are not on disk: {files}. `{command}` fetches them. {advice}",
            "its rows",
        )


@cache
def _warn_of_examples(name: str) -> None:
    logging.getLogger("pentagym").warning(
        "%s has no training rows on disk, so these are its few example rows. Fetch the others with "
        "`gym dataset download`, or give --arg tasks=FILE.",
        name,
    )


def _is_blank(path: str | Path) -> bool:
    """Whether its rows leave the prompt to the server, which the usual reader does not allow."""
    if (file := Path(path).expanduser()).suffix != ".jsonl" or not file.is_file():
        return False
    requests = [row.fields.get(NEMO_GYM_REQUEST) for row in islice(_lines(file), 1)]
    return any(isinstance(request, dict) and request.get("input") == [] for request in requests)


def _has_prompts(path: str | Path) -> bool:
    requests = (row.fields.get(NEMO_GYM_REQUEST) for row in _lines(Path(path).expanduser()))
    return all(isinstance(request, dict) and request.get("input") for request in requests)


def _lines(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as stream, closing(readers.TextFile(stream, str(path))) as file:
            yield from json_text.read_lines(file)
    except OSError as error:
        raise InputError(f"{path}: cannot read the task file: {error.strerror}") from None


def _task(row: Row, template: Mapping[str, str] | None) -> Task:
    """It is numbered by its position, as in Gym: the rows' own ids often repeat."""
    fields = dict(row.fields)
    request = fields.get(NEMO_GYM_REQUEST) or {}
    if template is not None and isinstance(request, dict) and not request.get("input"):
        fields[NEMO_GYM_REQUEST] = request | {"input": list(_filled(template, row))}
    messages, answer = _check(row.where, fields), fields.get("expected_answer")
    has_media = any(message.media for message in messages)
    prompt = messages if has_media else read_prompt(fields[NEMO_GYM_REQUEST]) or ()
    return Task(prompt, answer if isinstance(answer, str) else None, data=fields)


def _filled(template: Mapping[str, str], row: Row) -> Iterable[Json]:
    try:
        return [{"role": r, "content": text.format_map(row.fields)} for r, text in template.items()]
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise InputError(f"{row.where}: the prompt_config does not fit it: {error!r}") from None


def _checked(source: TaskSource, agents: Sequence[str], base: Path | None) -> Iterator[Located]:
    for where, task in _of_one_agent(source.read(base), agents):
        _check(where, task.data)
        yield where, task


def _of_one_agent(rows: Iterable[Located], alike: Sequence[str]) -> Iterator[Located]:
    """Gym sends each row of a blend to the agent that it names. Here all meet one verifier."""
    first = None
    for where, task in rows:
        reference = task.data.get("agent_ref")
        name = reference.get("name") if isinstance(reference, Mapping) else None
        if name not in (None, first := first or name) and not (name in alike and first in alike):
            raise Refused(
                f"{where} is for the agent {name}, and an earlier row is for {first}. Split the "
                "file by agent_ref, and give each part to its own server.",
                "its rows",
            )
        yield where, task


def _check(where: str, fields: Mapping[str, Any]) -> tuple[Message, ...]:
    try:
        return read_request(fields)[0]
    except ValueError as error:
        reason = "media that would be lost" if str(error).endswith("only text") else "its rows"
        raise Refused(f"{where} cannot be run as a NeMo Gym row: {error}.", reason) from None
