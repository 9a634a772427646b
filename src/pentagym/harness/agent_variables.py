"""The environment variables of an outside agent."""

import os
from collections.abc import Mapping

from pentagym.core import secrets
from pentagym.core.errors import InputError

HIDDEN = (
    *("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    # LangChain, LiteLLM and Anthropic's client read these too, and some prefer them.
    *("OPENAI_API_BASE", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL", "ANTHROPIC_AUTH_TOKEN"),
    *("PENTAGYM_MCP_URL", "PENTAGYM_MCP_TOKEN"),
)
"""The user's own values of these never reach an agent."""


def withheld() -> tuple[str, ...]:
    """Also any variable that holds a key we know of, such as the one `--api-key-env` names."""
    keys = [n for n, v in os.environ.items() if secrets.redact_text(v.strip()) == secrets.MASK]
    return (*HIDDEN, *keys)


def for_model(url: str, key: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": key,
        # Or the Agents SDK would send each rollout to OpenAI, with our key.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }


def for_tools(url: str, token: str) -> dict[str, str]:
    return {"PENTAGYM_MCP_URL": url, "PENTAGYM_MCP_TOKEN": token}


def without_proxy() -> dict[str, str]:
    """So that the user's proxy, if any, is not asked for the gateway."""
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    direct = "*" if others == "*" else ",".join(filter(None, [others, "127.0.0.1"]))
    return {"no_proxy": direct, "NO_PROXY": direct}


def checked(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)) or "\0" in name + value:
            raise InputError(f"env must map names to text, and {name!r} does not.")
        if not name or "=" in name:
            raise InputError("A name in env is empty or holds an equals sign.")
        if name in HIDDEN:
            raise InputError(f"env cannot set {name}: it has to lead to the rollout's own model.")
    return dict(env)
