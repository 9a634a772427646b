"""Where an installed package came from, kept in its own metadata so that it goes when that does."""

import base64
import csv
import hashlib
import json
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from pentagym.hub.sources import Folder, Repository, without_credentials

_STANDARD = "direct_url.json"  # PEP 610, which `pip freeze` reads too
_DIGEST = "pentagym_digest.json"  # the standard has no place for a folder's revision


def read(package: Distribution) -> tuple[str | None, str | None]:
    """Its URL and revision. A package from an index has neither."""
    try:
        record = json.loads(package.read_text(_STANDARD) or "{}")
        digest = json.loads(package.read_text(_DIGEST) or "null")
        revision = record.get("vcs_info", {}).get("commit_id", digest)
        return without_credentials(record["url"]), revision
    except (ValueError, KeyError, TypeError):
        return None, None


def write(package: Distribution, source: Folder | Repository, revision: str) -> None:
    """The installer saw only a temporary wheel, so its own record is of no use."""
    if isinstance(source, Folder):
        _put(package, _STANDARD, {"url": source.path.as_uri(), "dir_info": {}})
        _put(package, _DIGEST, revision)
        return
    record = {"url": source.public_url, "vcs_info": {"vcs": "git", "commit_id": revision}}
    inside = {"subdirectory": source.subdirectory} if source.subdirectory else {}
    _put(package, _STANDARD, record | inside)


def _put(package: Distribution, name: str, value: Any) -> None:
    """Write a metadata file, and list it in RECORD, from which an uninstall works."""
    record = next(
        file
        for file in package.files or ()
        if file.parts[0].endswith(".dist-info") and file.parts[1:] == ("RECORD",)
    )
    folder = Path(record.locate()).parent
    listed, data = f"{record.parent}/{name}", json.dumps(value)
    rows = [row for row in csv.reader(record.read_text().splitlines()) if row[:1] != [listed]]
    digest = base64.urlsafe_b64encode(hashlib.sha256(data.encode()).digest()).decode().rstrip("=")
    for file in (name, "RECORD"):
        (folder / file).unlink(missing_ok=True)  # it may be a hard link into uv's cache
    (folder / name).write_text(data)
    with (folder / "RECORD").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([*rows, [listed, f"sha256={digest}", len(data)]])
