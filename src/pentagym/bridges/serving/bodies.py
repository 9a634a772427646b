"""Parse JSON request bodies, and write JSON responses with secrets redacted."""

from typing import Any

from aiohttp import web

from pentagym.core import jsonio, secrets
from pentagym.core.dialects.base import Json


def read_object(text: str | bytes) -> Json:
    try:
        parsed = jsonio.loads_exact(text.encode() if isinstance(text, str) else text)
    except ValueError:
        raise ValueError("the request is not valid JSON") from None
    if not isinstance(parsed, dict):
        raise ValueError("the request must be a JSON object")
    return parsed


async def read_body(request: web.Request) -> Json:
    try:
        return read_object(await request.read())
    except web.RequestPayloadError:
        raise ValueError("the body does not match its Content-Encoding or its length") from None


def encoded(message: Any) -> str:
    return secrets.redact(jsonio.dumps(message)).decode()


def response(body: Any, status: int = 200) -> web.Response:
    return web.Response(text=encoded(body), status=status, content_type="application/json")
