"""List the bundled and installed environments, from their files and without running them."""

import ast
import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pentagym.core.version import __version__
from pentagym.environment.loading import Named, named_environments
from pentagym.hub import sources


@dataclass(frozen=True)
class Entry:
    name: str
    """What to give as ENV: PACKAGE/NAME where two environments share a name."""
    description: str
    bundled: bool
    package: str
    version: str
    source: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Catalog:
    environments: list[Entry]


def search(words: Sequence[str] = ()) -> Catalog:
    known = named_environments()
    uses = Counter(named.name for named in known)
    entries = [_entry(n, n.name if uses[n.name] == 1 else n.full_name) for n in known]
    wanted = " ".join(words).casefold().split()
    return Catalog([entry for entry in entries if _matches(entry, wanted)])


def _matches(entry: Entry, words: list[str]) -> bool:
    text = f"{entry.name} {entry.description} {'bundled' if entry.bundled else entry.package}"
    return all(word in text.casefold() for word in words)


def _entry(named: Named, name: str) -> Entry:
    package = named.distribution
    if package is None:
        return Entry(name, _first_line(named.module), True, named.package, __version__)
    summary = " ".join(" ".join(package.metadata.get_all("Summary", [])).split())
    url, revision = sources.read_origin(package)
    return Entry(name, summary, False, named.package, package.version, url, revision)


def _first_line(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    docstring = ast.get_docstring(ast.parse(Path(spec.origin).read_bytes())) or ""
    return docstring.partition("\n")[0]
