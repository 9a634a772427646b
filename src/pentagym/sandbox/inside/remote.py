"""The solution as the tests see it: proxies that forward each operation to another sandbox."""

from __future__ import annotations

import builtins
import json
from collections.abc import Callable
from typing import Any

from pentagym.sandbox.inside.values import Channel, decode, encode


class Stop(BaseException):
    """Ends a test, past any `except Exception` in it."""


class Solution:
    def __init__(self, channel: Channel) -> None:
        self.used = False
        self.stopped = ""
        """Why it can no longer answer."""
        self.misuse = ""
        """What the tests asked that cannot be done."""
        self._channel = channel
        self._known: dict[int, Any] = {}
        self._keys: dict[int, int] = {}

    def do(self, operation: str, *arguments: Any) -> Any:
        self.used = True
        if self.stopped:
            raise Stop
        reply = self._channel.exchange({"request": [operation, encode(arguments, self._key_of)]})
        try:
            value, error = self._read(json.loads(reply), operation, arguments)
        except Exception:
            self.stopped = self.stopped or "The solution's process sent something unreadable."
            raise Stop from None
        if error is not None:
            raise error
        return value

    def _read(
        self, reply: dict[str, Any], operation: str, arguments: tuple[Any, ...]
    ) -> tuple[Any, BaseException | None]:
        if "stopped" in reply:
            self.stopped = str(reply["stopped"]) or "The solution stopped."
            return None, Stop()
        if "arguments" in reply and operation == "call":
            _, kwargs, *args = decode(reply["arguments"], self._proxy)
            after = [*args, *kwargs.values()]
            for ours, theirs in zip([*arguments[2:], *arguments[1].values()], after):  # noqa: B905 (Python 3.9)
                _update(ours, theirs)
        if "raised" not in reply:
            return decode(reply["value"], self._proxy), None
        kind = self._error_class(reply["raised"])
        # That would quietly end a loop such as all(map(...)), before it had checked anything.
        if issubclass(kind, StopIteration) and operation != "next":
            kind = RuntimeError
        error = kind.__new__(kind)  # some constructors want more than a message
        error.args = (str(reply["message"]),)
        vars(error)["from_solution"] = True
        return None, error

    def _key_of(self, value: Any) -> list[Any]:
        if id(value) not in self._keys:
            self.misuse = f"A test passed the solution a {type(value).__name__}, not plain data."
            raise Stop
        return ["object", self._keys[id(value)]]

    def _proxy(self, name: str, content: Any) -> Any:
        if name == "object":
            return self._cached(content, lambda: Remote(self))
        kind = self._error_class([name, content])
        # With `TheirError = Exception`, an `except TheirError` would swallow a failed assert.
        return type(kind.__name__, (kind,), {}) if issubclass(AssertionError, kind) else kind

    def _error_class(self, data: list[Any]) -> type[Exception]:
        name, content = data
        if name == "builtin error":
            kind = getattr(builtins, content, Exception)
        else:
            key, title, base = content
            kind = self._cached(key, lambda: type(title, (self._error_class(base),), {}))
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(kind)
        return kind

    def _cached(self, key: int, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
            self._keys[id(self._known[key])] = key
        return self._known[key]


def _update(ours: Any, theirs: Any) -> None:
    """Show the tests what a call did to one of its arguments."""
    if isinstance(ours, (list, bytearray)):
        ours[:] = theirs
    elif isinstance(ours, (dict, set)):
        ours.clear()
        ours.update(theirs)


def _forward(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._pentagym_solution.do(operation, self, *arguments)


class Remote:
    """An object of the solution's. Comparisons are not passed on, so it equals only itself."""

    _pentagym_solution: Solution

    def __init__(self, solution: Solution) -> None:
        vars(self)["_pentagym_solution"] = solution

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._pentagym_solution.do("call", self, kwargs, *args)

    __getattr__, __setattr__ = _forward("getattr"), _forward("setattr")
    __getitem__, __setitem__ = _forward("getitem"), _forward("setitem")
    __iter__, __next__, __len__ = _forward("iter"), _forward("next"), _forward("len")
    __bool__, __str__, __repr__ = _forward("bool"), _forward("str"), _forward("repr")
    __instancecheck__ = _forward("has instance")
