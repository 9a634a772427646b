"""`pentagym gateway` as a process, with the official clients."""

import asyncio
import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import openai
import pytest
from gateway_clients import AGENTS, ANSWER, ASKING, Anthropic, Chat, Model, serving

from pentagym.runs.index import read_rollouts

UPSTREAM, OWN = "sk-upstream-4f9a1c77e2", "gateway-key-0123456789"


@pytest.fixture
def gateway(pentagym):
    @contextmanager
    def start(*words):
        env = os.environ | {"UPSTREAM": UPSTREAM, "OWN": OWN}
        with pentagym("gateway", "--port=0", *words, start=subprocess.Popen, env=env) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def recording_from(provider, model):
    provider.register(model, UPSTREAM)
    upstream = f"--base-url={provider.url}", "--api=anthropic", "--api-key-env=UPSTREAM"
    return "--model=big", *upstream, "--out=run"


def test_a_recording_survives_a_kill_and_carries_on(gateway, tmp_path):
    model = Model(lambda r: asyncio.sleep(0, ASKING if len(r.messages) == 2 else ANSWER))

    async def main():
        async with serving(model) as (provider, _):
            words = recording_from(provider, model)
            with gateway(*words, "--json") as process:
                first = json.loads(process.stdout.readline())
                for agent in AGENTS.values():
                    async with agent(first["url"], first["key"], True) as client:
                        await client.solve()
            assert [len(rollout.turns) for rollout in read_rollouts(tmp_path / "run")] == [2, 2, 2]
            with gateway(*words, "--key-env=OWN") as process:
                url = re.search(r"http://[\d.:]+\d", process.stdout.readline())[0]
                async with Anthropic(url, OWN) as again:
                    again.history = [*client.history, {"role": "user", "content": f"{OWN}?"}]
                    await again.ask()
                process.terminate()
                assert process.wait() == 0
                return process.stdout.read() + process.stderr.read()

    printed = asyncio.run(main())
    assert 'ANTHROPIC_API_KEY="$OWN"' in printed and "calls: 7, conversations: 3" in printed
    assert sorted(len(rollout.turns) for rollout in read_rollouts(tmp_path / "run")) == [2, 2, 3]
    written = printed + "".join(file.read_text() for file in (tmp_path / "run").iterdir())
    assert UPSTREAM not in written and OWN not in written


def test_ctrl_c_lets_a_call_finish_and_records_it(gateway, tmp_path):
    async def main():
        async def reply(request):
            process.send_signal(signal.SIGINT)
            assert "Waiting" in await asyncio.to_thread(process.stderr.readline)
            return ANSWER

        async with serving(model := Model(reply)) as (provider, _):
            with gateway(*recording_from(provider, model), "--json") as process:
                facts = json.loads(process.stdout.readline())
                async with Chat(facts["url"], facts["key"]) as client:
                    return (await client.ask()).text, process.wait()

    assert asyncio.run(main()) == (ANSWER.content, 0)
    assert [rollout.reply for rollout in read_rollouts(tmp_path / "run")] == [ANSWER.content]


def test_a_model_folder_is_served(gateway):
    from tiny_models import folder_of

    with gateway(f"--model={folder_of('llama')}", "--json") as process:
        facts = json.loads(process.stdout.readline())
        with openai.OpenAI(base_url=f"{facts['url']}/v1", api_key=facts["key"]) as client:
            messages = [{"role": "user", "content": "Hi"}]
            replies = [
                client.chat.completions.create(
                    model="x", messages=messages, max_tokens=20, seed=n, temperature=1
                )
                for n in (1, 1, None, None, None)
            ]
            counted = client.responses.input_tokens.count(input="Hi").input_tokens
    texts = [reply.choices[0].message.content for reply in replies]
    assert texts[0] == texts[1] and len(set(texts[2:])) > 1
    assert counted == replies[0].usage.prompt_tokens


@pytest.mark.parametrize(
    ("flag", "words"), [("--key-env=UNSET_KEY", "is not set"), ("--port=70000", "Cannot listen")]
)
def test_mistakes_get_one_line(pentagym, flag, words):
    result = pentagym("gateway", "--model=m", "--base-url=http://127.0.0.1:1/v1", flag)
    assert result.returncode == 2 and words in result.stderr and result.stderr.count("\n") == 1
