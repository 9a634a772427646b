"""Who wrote the commits, going by the domains of their addresses."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pentagym.analysis.surveying.repository import Commit

UNKNOWN = "unknown"

_SHOWN = 5
_PERSONAL = re.compile(
    r"(gmail|googlemail|outlook|hotmail|live|yahoo|icloud|me|proton|protonmail|pm|qq|163|126"
    r"|foxmail|gmx|yandex|mail|fastmail|naver)\..*|github\.com|gitlab\.com"
    r"|.*\.(local|localdomain|internal|lan|invalid)"
)
_DOMAIN = re.compile(r"[a-z0-9-]+\.((ac|co|com|edu|gov|net|org)\.[a-z]{2}|[a-z]+)$")


def is_bot(commit: Commit) -> bool:
    return "[bot]" in commit.author or "[bot]" in commit.email


def organisations(
    commits: Sequence[Commit], addresses: Iterable[tuple[str, str]]
) -> dict[str, int]:
    """Commits by domain. Many hide their address, so the last one that they did show counts."""
    latest: dict[str, str | None] = {}
    for name, email in addresses:
        latest[name] = latest.get(name) or _domain(email)
    counts = Counter(_domain(c.email) or latest.get(c.author) or UNKNOWN for c in commits)
    unknown = counts.pop(UNKNOWN, 0)
    main = {name: n for name, n in counts.most_common(_SHOWN) if n >= len(commits) / 100}
    return main | ({UNKNOWN: unknown} if unknown else {})


def _domain(email: str) -> str | None:
    found = _DOMAIN.search(email.rpartition("@")[2].lower()[-253:]) if "@" in email else None
    return found[0] if found and not _PERSONAL.fullmatch(found[0]) else None
