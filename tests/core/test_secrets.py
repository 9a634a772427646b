import json
from urllib.parse import quote

import pytest

from pentagym.core import jsonio, secrets


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    monkeypatch.setattr(secrets, "_forms", ())


@pytest.mark.parametrize("key", ["sk-proj-9fK2abc", 'a"b\\c/d+e=123', "0123456789abcdef", "q" * 32])
def test_a_key_is_hidden_in_text_json_and_urls(key):
    secrets.remember(key)
    assert secrets.redact_text(f"é \ud800 {key}!") == "é \ud800 [redacted]!"
    assert json.loads(secrets.redact(jsonio.dumps({"said": key * 2}))) == {"said": "[redacted]" * 2}
    assert secrets.redact_text(f"?k={quote(key, safe='')}") == "?k=[redacted]"


@pytest.mark.parametrize(
    "key",
    [
        "",
        "x",
        "none",
        "EMPTY",
        "password",
        "12345678",
        "not-needed",
        "sk-no-key-required",
        "API_KEY",
    ],
)
def test_a_placeholder_leaves_text_alone(key):
    secrets.remember(key)
    assert secrets.redact_text(f"say {key}") == f"say {key}"


def test_a_key_that_starts_with_another_is_hidden_whole():
    secrets.remember("sk-abc123")
    secrets.remember("sk-abc123-and-more")
    assert secrets.redact(b"sk-abc123-and-more sk-abc123") == b"[redacted] [redacted]"
