"""The viewer's HTTP server. It is read-only, listens only on loopback, and needs a token."""

import hashlib
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from aiohttp import web

from pentagym.core.errors import InputError, describe
from pentagym.core.media import Image
from pentagym.runs.index import PARSE_ERRORS, REPORT_FILE
from pentagym.runs.media import MediaStore
from pentagym.system import threads
from pentagym.system.install import cache_folder
from pentagym.system.listener import Access, listen
from pentagym.viewer.access import TOKEN, Login
from pentagym.viewer.folders import MissingError, find_runs
from pentagym.viewer.index import is_corruption, tidy
from pentagym.viewer.pages.rendering import render
from pentagym.viewer.pages.routes import PAGES, find_line
from pentagym.viewer.queries import Indexing, Visit

_STATIC = {"viewer.css": "text/css", "viewer.js": "text/javascript", "icon.svg": "image/svg+xml"}
_LIVE = ("runs", "run", "rollouts", "tasks", "failures")
_NOTHING = "default-src 'none'; base-uri 'none'; frame-ancestors 'none'"
_OURS = ("script-src", "style-src", "img-src", "connect-src", "form-action")
_POLICY = "; ".join([_NOTHING, *(f"{kind} 'self'" for kind in _OURS)])
# A run folder may come from anyone, so its report gets no script and no access to the viewer.
_REPORT_POLICY = f"{_NOTHING}; style-src 'unsafe-inline'; img-src data:; sandbox"
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@asynccontextmanager
async def serve(root: Path, port: int, token: str) -> AsyncIterator[str]:
    """Serve the runs under `root` to those who have the token, and yield the base URL."""
    with _cache() as cache:
        site = _Site(root.resolve(), cache, Login(token))
        async with listen({"/{page:.*}": site.handle}, Access(port=port)) as url:
            yield url


@dataclass(frozen=True)
class _Site:
    root: Path
    cache: Path
    login: Login
    memory: dict[object, Any] = field(default_factory=dict)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="It is read-only.", headers={"Allow": "GET, HEAD"})
        page, query = request.match_info["page"] or "runs", request.rel_url.raw_query_string
        if page in _STATIC or self.login.admits(request):
            seen = request.headers.get("X-Stamp")
            response: web.Response = await threads.call(self._answer, page, query, seen)
        else:
            kept = {key: value for key, value in request.query.items() if key != TOKEN}
            response = self._notice("login", 401, kept=kept, wrong=TOKEN in request.query)
            response.headers["WWW-Authenticate"] = "Bearer"
        response.headers.update(_HEADERS)
        if self.login.has_token(request):
            self.login.remember(request, response)
            response.headers["Cache-Control"] = "no-store"  # a cache would keep the link
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        return response

    def _answer(self, page: str, query: str, seen: str | None) -> web.Response:
        try:
            try:
                return self._visit(page, query, seen)
            except sqlite3.DatabaseError as error:
                if not is_corruption(error):
                    raise
                return self._visit(page, query, seen)  # that index has been deleted
        except Indexing as wait:
            return self._notice("indexing", 202, waiting=wait)
        except InputError as error:
            status = 404 if isinstance(error, MissingError) else 400
            return self._notice("problem", status, problem=str(error))
        except (OSError, sqlite3.Error, jinja2.UndefinedError, *PARSE_ERRORS) as error:
            problem = f"A file of the run may be damaged ({describe(error)})."
            return self._notice("problem", 500, problem=problem)

    def _visit(self, page: str, query: str, seen: str | None) -> web.Response:
        visit = Visit(self.root, self.cache, Visit.parse(query), self.memory)
        visit.query.pop(TOKEN, None)  # or the page's links would repeat it
        with visit.stack:
            return _page(page, visit, seen) if page in PAGES else _file(page, visit)

    def _notice(self, page: str, status: int, **variables: Any) -> web.Response:
        text = render(page, root=self.root, query={}, stamp="", **variables)
        return web.Response(status=status, text=text, content_type="text/html")


def _page(page: str, visit: Visit, seen: str | None) -> web.Response:
    """A live page polls with its stamp, and gets 204 if nothing has changed."""
    stamp = _stamp(page, visit) if page in _LIVE else ""
    if stamp == seen:
        return web.Response(status=204)
    variables = PAGES[page](visit)
    stamp = "incomplete" if visit.incomplete else stamp
    text = render(page, root=visit.root, query=visit.query, stamp=stamp, **variables)
    return web.Response(text=text, content_type="text/html")


def _stamp(page: str, visit: Visit) -> str:
    runs = find_runs(visit.root, "." if page == "runs" else visit.run().name)
    return hashlib.sha256(ascii([run.stamp for run in runs]).encode()).hexdigest()[:16]


def _file(page: str, visit: Visit) -> web.Response:
    if page in _STATIC:
        body = files("pentagym.viewer").joinpath("static", page).read_bytes()
        return web.Response(body=body, content_type=_STATIC[page], charset="utf-8")
    if page == "record":
        _, index = visit.open()
        body = index.line(find_line(visit, index))
        return web.Response(body=body, content_type="application/json", charset="utf-8")
    if page == "image":
        return _image(visit)
    if page == "report" and (path := visit.run().file(REPORT_FILE)):
        policy = {"Content-Security-Policy": _REPORT_POLICY}
        return web.Response(body=path.read_bytes(), content_type="text/html", headers=policy)
    raise MissingError("There is no such page.")


def _image(visit: Visit) -> web.Response:
    """Its type comes from its bytes, so a page or an SVG is never served, whatever its name."""
    store = MediaStore(visit.run().path)
    try:
        image = Image(store.load(visit.query.get("name", ""))).portable()
    except (InputError, ValueError) as error:
        raise MissingError(f"This image cannot be shown: {error}") from None
    policy = {"Content-Security-Policy": f"{_NOTHING}; style-src 'unsafe-inline'; sandbox"}
    return web.Response(body=image.data, content_type=image.media_type, headers=policy)


@contextmanager
def _cache() -> Iterator[Path]:
    """The index folder: private, as it holds the runs' text, and temporary if it cannot be made."""
    try:
        folder = cache_folder() / "view"
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            yield Path(temporary)
    else:
        tidy(folder)
        yield folder
