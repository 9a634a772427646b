"""Where an environment comes from: a folder, a git repository or a package index.

The text given to `pentagym add` is untrusted, and never becomes an option or a command. After the
install, the source is recorded in the package's own metadata, so an uninstall removes the record.
"""

import base64
import csv
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from importlib.metadata import Distribution
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, urlsplit, urlunsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pentagym.core.errors import InputError

_GIT_SCHEMES = ("https", "http", "ssh", "git", "file")
_SCP = re.compile(r"\w[\w.-]*@\w[\w.-]*:(?!-)[^:]+")
_HUB = re.compile(r"hf:(?://)?(?P<rest>(?:(?:datasets|spaces)/)?\w[\w.-]*/\w[\w.-]*(?:[@#].+)?)")
# Installers take a name that ends like this for a local file, and would build it unasked.
_FILE = re.compile(r".*\.(py|whl|zip|tar|gz|tgz|bz2|tbz|xz|txz|tlz|lz|lzma|zst)", re.IGNORECASE)
_FORMS = "Give a git URL, a folder, a package name or hf:OWNER/NAME."
_DIRECT_URL = "direct_url.json"  # PEP 610, which `pip freeze` reads too
_DIGEST = "pentagym_digest.json"  # PEP 610 has no place for a folder's revision


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def shown(self) -> str:
        return f"the folder {self.path}"


@dataclass(frozen=True)
class Repository:
    url: str = field(repr=False)
    """It may hold credentials, so only git is given it."""
    revision: str = ""
    subdirectory: str = ""

    @property
    def public_url(self) -> str:
        return _without_credentials(self.url)

    @property
    def shown(self) -> str:
        inside = f", folder {self.subdirectory}" if self.subdirectory else ""
        return f"the git repository {self.public_url}{inside}"


@dataclass(frozen=True)
class Package:
    requirement: str
    name: str
    extras: str

    @property
    def shown(self) -> str:
        return f"{self.requirement} on the package index"


Source = Folder | Repository | Package


def parse(text: str) -> Source:
    if not text or text.startswith("-") or not text.isprintable():
        raise InputError(f"That is not a source. {_FORMS}")
    if text.startswith("hf:"):
        return _hub_repository(text)
    if "://" in text or _SCP.fullmatch(text):
        return _repository(text.removeprefix("git+"))
    if os.path.isdir(path := os.path.expanduser(text)):  # noqa: PTH111, PTH112 (these never raise)
        return Folder(Path(path).resolve())
    if package := _package(text):
        refuse_pentagym(package.name)
        return package
    # A mistyped URL may still hold a password.
    what = "That" if re.search("[@?]", text) else repr(text)
    raise InputError(f"{what} is not a folder or a package name. {_FORMS}")


def refuse_pentagym(name: str) -> None:
    if canonicalize_name(name) == "pentagym":
        raise InputError("A package named pentagym would replace Pentagym, so it is not installed.")


def read_origin(package: Distribution) -> tuple[str | None, str | None]:
    """The URL and revision that it was installed from. A package from an index has neither."""
    try:
        record = json.loads(package.read_text(_DIRECT_URL) or "{}")
        digest = json.loads(package.read_text(_DIGEST) or "null")
        revision = record.get("vcs_info", {}).get("commit_id", digest)
        return _without_credentials(record["url"]), revision
    except (ValueError, KeyError, TypeError):
        return None, None


def write_origin(package: Distribution, source: Folder | Repository, revision: str) -> None:
    """The installer saw only a temporary wheel, so its own record is of no use."""
    if isinstance(source, Folder):
        _write_metadata(package, _DIRECT_URL, {"url": source.path.as_uri(), "dir_info": {}})
        _write_metadata(package, _DIGEST, revision)
        return
    record = {"url": source.public_url, "vcs_info": {"vcs": "git", "commit_id": revision}}
    inside = {"subdirectory": source.subdirectory} if source.subdirectory else {}
    _write_metadata(package, _DIRECT_URL, record | inside)


def _package(text: str) -> Package | None:
    """Accept a name, extras and version bounds. A URL, a marker or `===` can hold any text."""
    try:
        found = Requirement(text)
    except ValueError:
        return None
    is_file = _FILE.fullmatch(found.name) or _FILE.fullmatch(text.strip())
    if is_file or found.url or found.marker or "===" in text:
        return None
    return Package(text, found.name, f"[{','.join(sorted(found.extras))}]" if found.extras else "")


def _without_credentials(url: str) -> str:
    if "://" not in url:
        return url
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    if parts.scheme == "ssh" and user:  # there the name is an account, such as git, not a token
        host = f"{user.partition(':')[0]}@{host}"
    return urlunsplit((parts.scheme, host, parts.path, "", ""))


def _hub_repository(text: str) -> Repository:
    """Every Hugging Face repository is a git repository."""
    found = _HUB.fullmatch(text)
    if not found:
        raise InputError("Give hf:OWNER/NAME, hf:datasets/OWNER/NAME or hf:spaces/OWNER/NAME.")
    endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    return _repository(f"{endpoint.rstrip('/')}/{found['rest']}")


def _repository(text: str) -> Repository:
    """URL[@REVISION][#subdirectory=PATH], as pip writes it."""
    text, _, fragment = text.partition("#")
    url, revision = _split_url(text) if "://" in text else _split_scp(text)
    if revision and not re.fullmatch(r"\w[\w./+-]*", revision):
        raise InputError("What follows @ must be a branch, a tag or a commit.")
    inside = parse_qs(fragment).get("subdirectory", [""])[0]
    if inside.startswith("/") or ".." in PurePosixPath(inside).parts:
        raise InputError("#subdirectory= must be a folder inside the repository.")
    return Repository(url, revision, inside)


def _split_url(text: str) -> tuple[str, str]:
    try:
        parts = urlsplit(text)
        host, _ = parts.hostname or "", parts.port  # a bad port shows only when it is read
    except ValueError:
        raise InputError("That URL cannot be read. Percent-encode any password in it.") from None
    if parts.scheme not in _GIT_SCHEMES or host.startswith("-"):
        raise InputError(
            f"A git URL is SCHEME://HOST/PATH, with one of: {', '.join(_GIT_SCHEMES)}."
        )
    path, _, revision = parts.path.partition("@")
    return urlunsplit(parts._replace(path=path)), revision


def _split_scp(text: str) -> tuple[str, str]:
    host, _, rest = text.partition(":")
    path, _, revision = rest.partition("@")
    return f"{host}:{path}", revision


def _write_metadata(package: Distribution, name: str, value: Any) -> None:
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
