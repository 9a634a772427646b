"""Numbers, text and links as the pages show them."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, TypeGuard
from urllib.parse import urlencode

from pentagym.core.media import Media
from pentagym.core.rollout import Rollout
from pentagym.core.status import Status
from pentagym.viewer.folders import Run
from pentagym.viewer.queries import Filter

NOTHING = "\u2013"

# Control characters, marks that reverse or hide text, and lone surrogates.
_HIDDEN = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ud800-\udfff"
    "\U000e0000-\U000e007f]"
)
# An empty object is one token, and so is a list of numbers.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|\{\s*\}|\[[^\[\]{}"]*\]|[\[\]{},:]|[^\s\[\]{},:"]+')
_MAX_INDENT = 16


def visible(text: str) -> str:
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], text)


def is_number(value: object) -> TypeGuard[float]:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) < 2**63


def number(value: object) -> str:
    if not is_number(value):
        return NOTHING
    if value and not 0.001 <= abs(value) < 1e12:
        return re.sub(r"(?:\.0)?e\+?(-?)0?", r"e\1", f"{value:.1e}")
    # Three decimals, as `eval` prints, and more where those would make 0.9996 look perfect.
    places = next((n for n in range(3, 6) if round(value, n) % 1), 6 if abs(value) < 1e6 else 3)
    return f"{value:z,.{places}f}".rstrip("0").rstrip(".")


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def share(value: float) -> str:
    if 0.9995 <= value < 1:
        return ">99.9%"
    return f"{value:.1%}" if 0 < value < 0.01 or 0.99 < value < 1 else f"{value:.0%}"


def tone(reward: float | None) -> str:
    if reward is None:
        return "none"
    return "good" if reward >= 1 else "bad" if reward <= 0 else "fair"


def ending(status: str) -> str:
    return status.replace("_", " ")


def is_failure(status: str) -> bool:
    return Status(status).failed


def when(phase: str, step: int | None) -> str:
    if step is None:
        return ""
    if phase == "train":
        return f"step {step:,}"
    return f"held out at step {step:,}"


def as_text(value: object) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_named)
    )


def _named(value: object) -> str:
    return f"[{value.label}]" if isinstance(value, Media) else str(value)


def indented(text: str) -> str:
    """JSON with a member on each line. Only white space changes, so values stay as written."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return text
    depth, pieces = 0, []
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        line = "\n" + "  " * min(depth, _MAX_INDENT)
        after = line if token in ("{", "[", ",") else " " * (token == ":")
        pieces.append(line + token if token in ("}", "]") else token + after)
    return "".join(pieces)


def brief(text: str, length: int = 160) -> str:
    words = " ".join(text[: 4 * length].split())
    return words if len(words) <= length else f"{words[:length]}\u2026"


def link(page: str, run: Run | None = None, /, **query: Any) -> str:
    return relink(page, {"run": run and run.name}, **query)


def relink(page: str, query: Mapping[str, Any], /, **changes: Any) -> str:
    """The link to `page` with this query, changed. A change to None removes that parameter."""
    return f"/{page}?{query_text({**query, **changes})}".removesuffix("?")


def query_text(query: Mapping[str, Any]) -> str:
    pairs = {key: value for key, value in query.items() if value not in ("", None)}
    return urlencode(pairs, safe="/", errors="surrogatepass")


def rollout_link(run: Run, rollout: Rollout, page: str = "rollout", **more: Any) -> str:
    """The link names the attempt, so it stays valid when the file grows or after a retry."""
    return link(page, run, **Filter.group_of(rollout).query(), sample=rollout.sample, **more)


def group_link(run: Run, rollout: Rollout) -> str:
    return link("task", run, **Filter.group_of(rollout).query())
