"""A key goes to its own endpoint and nowhere else."""

import base64
import pickle
import traceback

import pytest
from aiohttp import web
from models.endpoint_server import (
    Server,
    ask,
    error,
    hurry,
    lose_patience,
    ok,
    one_call,
    run,
    serving,
)

from pentagym.core import secrets
from pentagym.core.errors import InputError, RunError
from pentagym.models.endpoint.address import Address
from pentagym.models.endpoint.model import Endpoint

KEY = "sk-7Hq2/Zx91LmPw44"


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    hurry(monkeypatch)
    monkeypatch.setattr(secrets, "_forms", ())


def test_the_key_is_sent_as_a_bearer_token():
    server, _ = one_call(lambda _: ok(), api_key=f"{KEY}\n")
    assert server.calls[0].request.headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("variable", "url", "sent"),
    [
        (None, "https://api.openai.com/v1", True),
        ("", "https://API.openai.com:443/v1/", True),
        (None, "http://api.openai.com/v1", False),
        (None, "https://api.openai.com.example/v1", False),
        (None, "http://localhost:8000/v1", False),
        ("http://localhost:8000/v1", "http://localhost:8000/other", True),
        ("http://localhost:8000/v1", "http://localhost:8001/v1", False),
        ("http://localhost:8000/v1", "https://api.openai.com/v1", False),
        ("http://[broken", "https://api.openai.com/v1", False),
    ],
)
def test_the_ambient_key_stays_with_its_origin(monkeypatch, variable, url, sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    if variable is not None:
        monkeypatch.setenv("OPENAI_BASE_URL", variable)
    # An Address opens no connection.
    assert ("Authorization" in Address(url, None).headers) is sent
    assert "Authorization" not in Address(url, "").headers


@pytest.mark.parametrize("status", [200, 400, 401, 500])
@pytest.mark.parametrize("key", [KEY, "sk-1234"])
def test_an_echoed_key_reaches_no_error(monkeypatch, status, key):
    lose_patience(monkeypatch, 0.1)
    echo = f"Wrong\n\x1b[2J Bearer {key} or sk-7****Pw44 " + "x" * 220 + f" {key} " * 20
    _, result = one_call(lambda _: error(status, echo), api_key=key)
    assert isinstance(result, Exception) and str(result).isprintable()
    shown = "".join(traceback.format_exception(result))
    assert "sk-" not in shown and "Pw44" not in shown


def test_a_401_without_a_key_says_how_to_give_one():
    assert "--api-key-env NAME" in str(one_call(lambda _: error(401))[1])
    assert "check the API key" in str(one_call(lambda _: error(401), api_key=KEY)[1])


def test_credentials_in_the_url_are_used_and_never_shown():
    def add_secrets(url):
        return url.replace("//", "//me:pass%40word1@") + f"?key={KEY}"

    server, _ = one_call(lambda _: ok(), url=add_secrets)
    request = server.calls[0].request
    assert base64.b64decode(request.headers["Authorization"].split()[1]) == b"me:pass@word1"
    assert request.query["key"] == KEY
    endpoint = Endpoint("small", add_secrets(server.url))
    assert endpoint.describe() == {"model": "small", "base_url": server.url}
    assert repr(endpoint) == f"Endpoint('small', '{server.url}')"
    assert secrets.redact_text(f"{KEY} pass@word1") == "[redacted] [redacted]"
    with pytest.raises(InputError, match="not both"):
        Endpoint("small", add_secrets(server.url), api_key=KEY)


def test_an_unpickled_endpoint_remembers_its_key(monkeypatch):
    data = pickle.dumps(Endpoint("small", "http://localhost", api_key=KEY))
    monkeypatch.setattr(secrets, "_forms", ())
    pickle.loads(data)
    assert secrets.redact_text(KEY) == "[redacted]"


def test_a_redirect_is_reported_and_not_followed():
    async def main():
        async with serving(lambda _: ok()) as (elsewhere, _):
            moved = web.Response(status=307, headers={"Location": f"{elsewhere.url}?t=private"})
            async with serving(lambda _: moved, api_key=KEY) as (_, endpoint):
                with pytest.raises(RunError, match=f"redirect to {elsewhere.url}, which"):
                    await endpoint.complete(ask())
            assert not elsewhere.calls

    run(main())


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://model.example", "http://127.0.0.1:9"),
        ("https://exempt.example", None),
        ("http://model.example", None),
        ("https://localhost", None),
        ("https://[::1]:8000", None),
    ],
)
def test_only_remote_https_goes_through_a_proxy(monkeypatch, url, proxy):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "exempt.example")
    assert Address(url, None).proxy() == proxy


def test_a_proxy_is_not_shown_the_key(monkeypatch):
    lose_patience(monkeypatch, 0.1)
    seen = []

    class Proxy(Server):
        async def handle(self, request):
            seen.append((request.method, str(request.headers)))
            return web.Response(status=403)

    async def main():
        proxy = Proxy(None)
        await proxy.start()
        monkeypatch.setattr(Address, "proxy", lambda _: proxy.url)
        endpoint = Endpoint("small", proxy.url.replace("http", "https"), api_key=KEY)
        with pytest.raises(RunError, match="HTTPS_PROXY answered HTTP 403"):
            await endpoint.complete(ask())
        await endpoint.close()
        await proxy.stop()

    run(main())
    assert seen and all(method == "CONNECT" and KEY not in headers for method, headers in seen)
