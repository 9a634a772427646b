"""An agent that knows nothing of Pentagym: it drafts an answer, and then checks it.

Usage: echo QUESTION | python plain_agent.py chat|responses|anthropic
"""

import json
import os
import sys
import urllib.request

MODEL = "any"


def post(base: str, path: str, body: dict) -> dict:
    headers = {"Content-Type": "application/json"}
    if base == "ANTHROPIC":
        headers |= {"x-api-key": os.environ["ANTHROPIC_API_KEY"], "anthropic-version": "2023-06-01"}
    else:
        headers |= {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    url, data = os.environ[f"{base}_BASE_URL"] + path, json.dumps({"model": MODEL} | body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
        return json.load(response)


def chat(messages: list[dict]) -> str:
    answer = post("OPENAI", "/chat/completions", {"messages": messages})
    return answer["choices"][0]["message"]["content"]


def responses(messages: list[dict]) -> str:
    output = post("OPENAI", "/responses", {"input": messages})["output"]
    return "".join(
        p["text"] for item in output if item["type"] == "message" for p in item["content"]
    )


def anthropic(messages: list[dict]) -> str:
    blocks = post("ANTHROPIC", "/v1/messages", {"messages": messages, "max_tokens": 256})["content"]
    return "".join(block["text"] for block in blocks if block["type"] == "text")


if __name__ == "__main__":
    ask = {"chat": chat, "responses": responses, "anthropic": anthropic}[sys.argv[1]]
    messages = [{"role": "user", "content": sys.stdin.read()}]
    messages.append({"role": "assistant", "content": ask(messages)})
    messages.append({"role": "user", "content": "Check it, and answer with the number only."})
    print(ask(messages))
