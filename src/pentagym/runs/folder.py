"""A run folder, open for writing by one process."""

import json
import logging
import math
import platform
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

import filelock

from pentagym.core import secrets
from pentagym.core.description import SOURCE_FILES, Digest
from pentagym.core.errors import InputError, PentagymError, TooManyFailures, describe
from pentagym.core.rollout import Rollout
from pentagym.core.version import __version__
from pentagym.runs.index import (
    METRICS_FILE,
    ROLLOUTS_FILE,
    RUN_FILE,
    RolloutIndex,
    read_run,
)
from pentagym.runs.logs import conversations
from pentagym.runs.masking import mask_rollout, mask_secrets
from pentagym.runs.media import MediaStore
from pentagym.runs.records import FORMAT_VERSION, RunRecord, write_rollout
from pentagym.system.files import LineLog, atomic, make_folder, make_private, writing

log = logging.getLogger("pentagym")

_OUR_FILES = (ROLLOUTS_FILE, METRICS_FILE, "checkpoints", "model", "best")
_CODE = ("harness_digest", "reward_digest", "script_digest", "advantage", "loss")
_IF_HARMLESS = "or add --allow-code-change if the earlier results still hold."
_TRACKERS_FOLDERS = ("tensorboard", "wandb")


class RunFolder:
    """Creates the folder, or resumes it if it holds the same run.

    `identity` must match when the run is resumed, and `settings` may change. With
    `allow_code_change`, so may the part of `identity` that stands for the user's code.
    """

    def __init__(
        self,
        out: str | Path | None,
        kind: str,
        identity: dict[str, Any],
        settings: dict[str, Any],
        *,
        allow_code_change: bool = False,
    ) -> None:
        self.path = _make_folder(out, kind)
        self.media = MediaStore(self.path, self._raise_format)
        with ExitStack() as stack:
            stack.callback(self._lock().release)
            earlier = self._earlier_run()
            self.index = RolloutIndex(self.path)
            stack.callback(lambda: self.index.close())
            self.record = _new_run(kind, identity, settings)
            if earlier is not None:
                self._resume(earlier, allow_code_change)
                self.record.format_version = earlier.format_version
            self.save()
            self._rollouts = stack.enter_context(closing(LineLog(self.path / ROLLOUTS_FILE)))
            for name in _TRACKERS_FOLDERS if kind in ("train", "sft") else ():
                stack.callback(make_private, self.path / name)
            self._stack = stack.pop_all()
        if not out:
            log.warning("Saving in %s. To resume it, add --out %s.", self.path, self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            if isinstance(error, TooManyFailures):
                self.record.stopped_at_max_failures = self.record.settings.get("max_failures")
            if error is None:
                self.record.unfinished = None
                self.save()
                return
            interrupted = not isinstance(error, Exception)
            self.record.unfinished = "It was interrupted." if interrupted else describe(error)
            with suppress(PentagymError, OSError):  # a full disk must not hide the first error
                self.save()

    def append(self, rollout: Rollout) -> None:
        record = write_rollout(rollout, self.media)
        # An import masks its own rollouts, unless it is told to keep their secrets.
        imported = self.record.kind == conversations.KIND
        self._rollouts.append(record if imported else mask_rollout(record))

    def save(self, **results: Any) -> None:
        """Write `run.json`, with these results added."""
        self.record.results |= results
        with atomic(self.path / RUN_FILE) as draft:
            draft.write_bytes(_encode(self.record))

    def clear_rollouts(self) -> None:
        with writing(self.path / ROLLOUTS_FILE):
            (self.path / ROLLOUTS_FILE).write_bytes(b"")
        self.reindex()

    def reindex(self) -> None:
        """`index` holds only what was stored when it was made."""
        self.index.close()
        self.index = RolloutIndex(self.path)

    def _raise_format(self) -> None:
        """An older release would take a reference to media for a task's own data."""
        if self.record.format_version < FORMAT_VERSION:
            with atomic(self.path / RUN_FILE) as draft:
                draft.write_bytes(_encode(replace(self.record, format_version=FORMAT_VERSION)))
            self.record.format_version = FORMAT_VERSION

    def _lock(self) -> filelock.BaseFileLock:
        """The system drops this lock when its process dies, so a kill leaves none behind."""
        lock = filelock.FileLock(self.path / ".lock", mode=0o600, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing to {self.path}. Use another --out."
            ) from None
        except OSError:
            with writing(self.path):
                raise
        return lock

    def _earlier_run(self) -> RunRecord | None:
        if (self.path / RUN_FILE).exists():
            return read_run(self.path)
        if taken := [name for name in _OUR_FILES if (self.path / name).exists()]:
            raise InputError(f"{self.path} holds {taken[0]} but no {RUN_FILE}. Use another --out.")
        return None

    def _has_results(self) -> bool:
        """Fine-tuning stores no rollouts, and distilling keeps each stage in its own folder."""
        stages = ("checkpoints", "sft/checkpoints", "candidates")
        return self.index.any_scored or any((self.path / name).exists() for name in stages)

    def _resume(self, earlier: RunRecord, allow_code_change: bool) -> None:
        run = RunRecord.read(json.loads(_encode(self.record)))  # as it would be read back
        changes, of_code = _changes(earlier, run)
        # A run that failed outright, as with a mistyped model, may be corrected in place.
        keeps = self._has_results() or not _same_attempts(earlier, run, len(self.index))
        if changes or (of_code and not (keeps and allow_code_change)):
            if keeps:
                advice = "or the earlier settings." if changes else _IF_HARMLESS
                raise InputError(
                    f"{self.path} holds a different run: {'; '.join([*changes, *of_code])}. "
                    f"Use another --out, {advice}"
                )
            self._forget_crashes()
            return
        if run.kind == "eval" and len(self.index) and (lowered := _lowered(earlier, run)):
            raise InputError(
                f"{self.path} holds a larger run: {lowered}. Its summary would leave out rollouts "
                "that stay in the folder. Use another --out, or the earlier settings."
            )
        # What made everything crash may have been fixed unseen, as by installing a package.
        limit = run.settings.get("max_failures")
        stopped = limit is not None and earlier.stopped_at_max_failures == limit
        if stopped and not self._has_results():
            self._forget_crashes()
        before, now = (r.settings.get("base_url") for r in (earlier, run))
        if before != now:
            log.warning("Resuming at %s a run that was begun at %s.", now or "this machine", before)
        allowed = [{"time": run.created, "changed": of_code}] if of_code else []
        self.record.code_changes = [*(earlier.code_changes or ()), *allowed] or None
        first_release = run.kind == "eval" and SOURCE_FILES not in earlier.settings
        self.record.old_scores = earlier.old_scores or first_release or None
        self.record = replace(
            self.record, created=earlier.created, results=earlier.results, timing=earlier.timing
        )

    def _forget_crashes(self) -> None:
        """When a run starts again with nothing scored, old crashes must not count against it."""
        if self.index.any_crashed:
            self.clear_rollouts()


def _make_folder(out: str | Path | None, kind: str) -> Path:
    stem = f"runs/{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    for copy in count(1):
        path = Path(out).expanduser() if out else Path(stem if copy == 1 else f"{stem}-{copy}")
        try:
            make_folder(path, exist_ok=bool(out))
            if not any(path.iterdir()):  # one with other things in it is not ours to close
                make_private(path.resolve())
            break
        except OSError as error:
            if out or not path.is_dir():
                raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from None
    return path


def _new_run(kind: str, identity: dict[str, Any], settings: dict[str, Any]) -> RunRecord:
    loaded = [name for name in ("torch", "transformers", "peft") if name in sys.modules]
    versions = {"pentagym": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in loaded}
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return RunRecord(kind, created, identity | settings, list(identity), versions, unfinished="")


def _encode(run: RunRecord) -> bytes:
    stored = {k: v if k == "settings" else _mask_sentences(v) for k, v in run.write().items()}
    if isinstance(body := run.settings.get("extra_body"), str):  # a proxy may take a key there
        stored["settings"] = run.settings | {"extra_body": mask_secrets(body)}
    return secrets.redact(json.dumps(stored, indent=2, default=str).encode()) + b"\n"


def _mask_sentences(value: Any) -> Any:
    """Errors and warnings may quote a secret. Paths and names are read back, and must stay."""
    if isinstance(value, dict):
        return {_mask_sentences(key): _mask_sentences(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_mask_sentences, value))
    return mask_secrets(value) if isinstance(value, str) and " " in value else value


def _changes(earlier: RunRecord, run: RunRecord) -> tuple[list[str], list[str]]:
    """What differs in the settings that must match, and what differs in the user's code."""
    if earlier.kind != run.kind:
        return [f"it was made by {earlier.kind}, not {run.kind}"], []
    changes: list[str] = []
    of_code: list[str] = []
    for key in dict.fromkeys([*earlier.fixed, *run.fixed]):
        before, now = earlier.settings.get(key), run.settings.get(key)
        same = Digest(before) == now if isinstance(before, str) else before == now
        if same or (key == "model" and _moved(earlier.settings, run.settings)):
            continue
        found = of_code if key in _CODE and before and now else changes
        if key == SOURCE_FILES:
            of_code += _changed_files(before, now)
        elif key.endswith("_digest"):
            owner = "model" if key == "script_digest" else "environment"
            found.append(f"the {owner}'s {key.removesuffix('_digest')} changed")
        else:
            found.append(f"{key} was {before!r} and is now {now!r}")
    return changes, of_code


def _changed_files(before: dict[str, str] | None, now: dict[str, str] | None) -> list[str]:
    """A file that was only renamed has not changed. Runs of Pentagym 0.1 list no files."""
    if before is None or now is None:
        return []
    kept = {*before.values()} & {*now.values()}
    names = {name for files in (before, now) for name, value in files.items() if value not in kept}
    return [f"{', '.join(sorted(names))} changed"] if names else []


def _moved(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """The same weights, in a run folder of the same name: a folder above it has moved."""
    weights = before.get("model_weights")
    if weights is None or weights != now.get("model_weights"):
        return False
    return Path(before["model"]).parts[-2:] == Path(now["model"]).parts[-2:]


def _lowered(earlier: RunRecord, run: RunRecord) -> str | None:
    for key in ("samples", "limit"):
        before, now = earlier.settings.get(key), run.settings.get(key)
        if (now or math.inf) < (before or math.inf):
            return f"{key} was {before or 'not set'} and is now {now}"
    return None


def _same_attempts(earlier: RunRecord, run: RunRecord, stored: int) -> bool:
    """Whether new lines will replace the stored ones, and so leave nothing of the earlier run."""
    if earlier.kind == conversations.KIND:  # these have no reward, yet did not fail
        return not stored
    keys = ("tasks_digest", "eval_tasks_digest", "samples", "limit")
    same = all(earlier.settings.get(key) == run.settings.get(key) for key in keys)
    return not stored or (same and earlier.kind == run.kind)
