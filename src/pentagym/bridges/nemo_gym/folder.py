"""Write the generated files at each start, and never over anything of the user's."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pentagym.core import jsonio
from pentagym.core.errors import InputError
from pentagym.rollout.files import atomic, writing

_LEDGER = ".pentagym-written.json"


def write_folder(folder: Path, files: Mapping[str, Iterable[bytes] | None]) -> list[str]:
    """None removes a file of an earlier start. Returns the names of those kept, as edited."""
    with writing(folder):
        ledger = _read_ledger(folder)
        present = [name for name in files if (folder / name).exists()]
        if theirs := [name for name in present if name not in ledger and files[name] is not None]:
            raise InputError(f"{folder / theirs[0]} is in the way. Choose another --out.")
        kept = [name for name in present if _digest(folder / name) != ledger.get(name)]
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name in [name for name in files if name not in kept]:
                ledger[name] = _replace(folder / name, files[name])
        finally:
            with atomic(folder / _LEDGER) as draft:
                draft.write_bytes(jsonio.dumps({n: d for n, d in ledger.items() if d}))
    return [name for name in kept if name in ledger]


def _replace(path: Path, chunks: Iterable[bytes] | None) -> str | None:
    if chunks is None:
        path.unlink(missing_ok=True)
        return None
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as draft, draft.open("wb") as file:
        file.writelines(chunks)
    return _digest(path)


def _read_ledger(folder: Path) -> dict[str, str | None]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out must be a folder, and {folder} is a file.")
    with suppress(FileNotFoundError, ValueError):
        if isinstance(ledger := jsonio.loads((folder / _LEDGER).read_bytes()), dict):
            return ledger
    return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
