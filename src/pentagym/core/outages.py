"""Tell an outage, which is nobody's score, from a crash, which counts against the model."""

import errno
import traceback
from asyncio import CancelledError

from pentagym.core.errors import Crash, Failure, LimitReached

_HTTP_CLIENTS = ("aiohttp", "anthropic", "httpcore", "httpx", "openai", "requests", "urllib")
# A timeout that passed through one of these was a wait for a server.
_CALLERS = (*_HTTP_CLIENTS, "http.client", "pentagym.models.", "pentagym.reward.judge_model")
# By name, so that none of the clients is imported.
_NO_ANSWER = {
    "APIConnectionError",
    "ClientConnectionError",
    "ConnectionError",
    "NetworkError",
    "RemoteProtocolError",
    "Timeout",
    "TimeoutException",
    "gaierror",
}
_NO_NETWORK = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EMFILE, errno.ENFILE)
_NO_SERVICE = (401, 402, 403, 408, 429, *range(500, 600))


def is_outage(error: BaseException) -> bool:
    """Whether this error, or one that led to it, is a `Failure` or a server that is not serving."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (
            (link := pending.pop()) is None
            or isinstance(link, Crash | LimitReached)
            or id(link) in seen
        ):
            continue
        if isinstance(link, Failure) or _is_unreachable(link) or _is_unavailable(link):
            return True
        seen.add(id(link))
        pending += link.__cause__, link.__context__
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions
    return False


def _is_unreachable(error: BaseException) -> bool:
    if isinstance(error, TimeoutError | CancelledError):
        frames = traceback.walk_tb(error.__traceback__)
        return any(str(f.f_globals.get("__name__")).startswith(_CALLERS) for f, _ in frames)
    if isinstance(error, BrokenPipeError):  # as from a program that the model's input has ended
        return False
    if isinstance(error, OSError) and error.errno in _NO_NETWORK:
        return True
    return any(kind.__name__ in _NO_ANSWER for kind in type(error).__mro__)


def _is_unavailable(error: BaseException) -> bool:
    """Whether it is an HTTP client's error for a status that says nothing about the request."""
    if not any(kind.__module__.startswith(_HTTP_CLIENTS) for kind in type(error).__mro__):
        return False
    # urllib's error hands on unknown attributes to a file that it may not have.
    response = vars(error).get("response")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status in _NO_SERVICE
