"""Our exported environments, under `vf-eval` and under the calls that prime-rl makes."""

import json
import re
import sys
from contextlib import contextmanager

import pytest
from aiohttp import web
from stored_runs import call

from bench.common import ROOT, run
from compat.verifiers_peers import (
    PROGRAMS,
    evaluate,
    in_background,
    peer,
    reward_of,
    served,
    vf_eval,
)
from pentagym.bridges.verifiers.export import write

TOOLS = PROGRAMS / "our_tools.py"
MIXTURE = f"""\
import sys
import pentagym as pg

tools = pg.load_environment({str(TOOLS)!r}, size=5)
program = pg.Environment(
    [{{"prompt": f"What is {{n}} + 7?", "answer": f"the sum is {{n + 7}}"}} for n in (10, 11)],
    harness=pg.Command([sys.executable, {str(ROOT / "examples/agents/plain_agent.py")!r}, "anthropic"]),
    reward=pg.reward.exact_match,
)
env = pg.mix({{"tools": tools, "program": program}})
"""  # noqa: E501
CONTEXT = 1500


def adder(messages):
    """By the number in the task: right, wrong, unaided, never done, and one that breaks things."""
    n = int(re.search(r"(\d+) \+", " ".join(message.content for message in messages))[1])
    if n >= 10 or n == 2:
        return f"the sum is {0 if n == 11 else n + 7}"
    if messages[-1].role == "tool" and n != 3:
        return "raise" if n == 4 else messages[-1].content.replace("TOTAL", "the sum is")
    return call("add", a=n, b=8 if n == 1 else 7)


def test_vf_eval_gets_our_rewards(tmp_path):
    (file := tmp_path / "mixed.py").write_text(MIXTURE)
    write(str(file), {}, tmp_path / "mixed")
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "site", tmp_path / "mixed"]
    run([sys.executable, "-m", "pip", *install], timeout=600)
    with served(adder) as url:
        episodes = vf_eval("pentagym-mixed", url, cwd=tmp_path, path=tmp_path / "site")
    theirs = {episode["task"]["data"]["id"]: reward_of(episode) for episode in episodes}
    ours = {id_: r.reward for id_, r in evaluate(file, adder, tmp_path / "ours").items()}
    assert theirs == ours
    assert [ours[f"tools/{n}"] for n in range(5)] == [1.125, 0.125, 1, 0.5, None]
    assert [ours[f"program/{n}"] for n in range(2)] == [1, 0]


def test_settings_that_would_change_the_environment_are_refused(tmp_path):
    write(str(TOOLS), {}, out := tmp_path / "tools")
    peer("current", "python", PROGRAMS / "refusals.py", "got.json", cwd=tmp_path, path=out)
    harness, runtime, prompt = json.loads((tmp_path / "got.json").read_text())
    assert "no harness id" in harness and "no runtime type" in runtime and "system prompt" in prompt


class Engine:
    """vLLM's token route. It spells "he" as two ids, which tokenizing its text would make one."""

    def __init__(self, tokenizer):
        self.tokenizer, self.calls, self.limits = tokenizer, {}, set()

    def reply(self, prompt):
        n, totals = int(re.search(r"(\d+) \+ 7", prompt)[1]), re.findall(r"TOTAL (\d+)", prompt)
        if totals and n == 5:
            raise web.HTTPInternalServerError(text="the GPU fell off the bus")
        if len(totals) >= 2 and n != 3:
            return n, {1: "the sum is 0", 4: "raise"}.get(n, f"the sum is {totals[-1]}")
        # Spaced as no template would write it. The prompt after task 2's does not fit.
        text = "then" + "." * (CONTEXT if n == 2 else 0)
        return (
            n,
            f'{text}<tool_call>\n{{"name":"add", "arguments":{{"a":{n},"b": 7}}}}\n</tool_call>',
        )

    async def generate(self, request):
        body = await request.json()
        n, text = self.reply(self.tokenizer.decode(body["token_ids"]))
        ids = self.tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)
        merged, *apart = self.tokenizer.convert_tokens_to_ids(["he", "h", "e"])
        ids = [part for id_ in ids for part in (apart if id_ == merged else [id_])]
        logprobs = [-(id_ + 1) / 512 for id_ in ids]
        self.calls.setdefault(str(n), []).append((body["token_ids"], ids, logprobs))
        self.limits.add(body["sampling_params"]["max_tokens"])
        content = [
            {"token": f"token_id:{i}", "logprob": p} for i, p in zip(ids, logprobs, strict=True)
        ]
        choice = {"token_ids": ids, "finish_reason": "stop", "logprobs": {"content": content}}
        return web.json_response({"request_id": "r", "choices": [choice]})

    async def models(self, request):
        return web.json_response({"data": [{"id": "m", "max_model_len": CONTEXT}]})

    @contextmanager
    def served(self):
        app = web.Application()
        app.router.add_post("/inference/v1/generate", self.generate)
        app.router.add_get("/v1/models", self.models)
        runner = web.AppRunner(app)
        with in_background() as wait:
            wait(runner.setup())
            wait(web.TCPSite(runner, "127.0.0.1", 0).start())
            try:
                yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            finally:
                wait(runner.cleanup())


# prime-rl 0.8.0 was written against the release that is also the last with the legacy API.
@pytest.mark.parametrize("generation", ["current", "legacy"])
def test_prime_rl_gets_exact_tokens_and_no_false_zeros(generation, tmp_path):
    from chat_tokenizers import make_tokenizer

    tokenizer = make_tokenizer("")
    tokenizer.add_tokens(["<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    write(str(TOOLS), {"size": "6"}, out := tmp_path / "tools")
    with (engine := Engine(tokenizer)).served() as url:
        words = [out / "prime-rl.toml", url, tmp_path / "tokenizer", "got.json"]
        command = ["python", PROGRAMS / "orchestrator.py", *words]
        peer(generation, *command, cwd=tmp_path, path=out, tokenizers=True)
    got = json.loads((tmp_path / "got.json").read_text())

    assert [got[n]["ok"] for n in "012345"] == [True] * 4 + [False] * 2, got["0"]["error"]
    assert [got[n]["rewards"]["reward"] for n in "0123"] == [1.25, 0.25, 0.125, 0.375]
    assert [got[n]["status"] for n in "23"] == ["out_of_context", "out_of_turns"]
    outage = "fell off the bus" if generation == "current" else "500"  # its body, or its status
    assert "grader is down" in got["4"]["error"] and outage in got["5"]["error"]
    assert not any(got["4"]["rewards"].values()) and not any(got["5"]["rewards"].values())
    assert engine.limits == {200} and len(engine.calls["0"]) == 3
    for n in "0123":
        ((ids, mask, logprobs),) = got[n]["branches"]
        wanted_mask, wanted_logprobs = [], []
        for prompt, sampled, chances in engine.calls[n]:
            assert ids[: len(prompt) + len(sampled)] == prompt + sampled
            wanted_mask += [False] * (len(prompt) - len(wanted_mask)) + [True] * len(sampled)
            wanted_logprobs += chances
        assert mask == wanted_mask and len(ids) == len(mask)
        assert [p for p, m in zip(logprobs, mask, strict=True) if m] == wanted_logprobs
    ((ids, mask, _),) = got["0"]["branches"]
    assert tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids
    masked = tokenizer.decode([id_ for id_, m in zip(ids, mask, strict=True) if not m])
    assert masked.count("TOTAL 7") == 2 == tokenizer.decode(ids).count("TOTAL")
