"""Evaluation on a real llama-server, against the same model run in this process."""

import pytest
from tiny_models import folder_of

import pentagym as pg
from compat.llama_server import serving, write_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    write_gguf(MODEL, file := tmp_path_factory.mktemp("gguf") / "model.gguf")
    with serving(file, CONTEXT) as url:
        yield url
    file.unlink()


async def two_turns(episode):
    first = [*episode.task.messages, await episode.chat(episode.task.messages)]
    await episode.chat([*first, pg.Message("user", "Thanks. Say bye.")])


def turns(out):
    rollouts = sorted(pg.read_rollouts(out), key=lambda r: (r.task.id, r.sample))
    return [turn for rollout in rollouts for turn in rollout.turns]


def test_greedy_ids_are_those_of_the_local_model_over_two_turns(url, tmp_path):
    tasks = ["What is the capital of France?", "Repeat exactly: 🙂🙂🙂 東京"]
    env = pg.Environment(
        tasks, harness=two_turns, reward=lambda r: "Paris" in r.messages[1].content
    )
    local = pg.evaluate(env, MODEL, out=tmp_path / "local", **GREEDY)
    served = pg.evaluate(env, MODEL, base_url=url, api="tokens", out=tmp_path / "ids", **GREEDY)
    assert (served.failed, served.mean_reward) == (0, local.mean_reward) == (0, 0.5)
    ours, theirs = (
        [(t.tokens.prompt_ids, t.tokens.sampled_ids, t.stop) for t in turns(tmp_path / name)]
        for name in ("local", "ids")
    )
    assert ours == theirs and {stop for _, _, stop in theirs} == {"end", "token_limit"}
    chat = pg.evaluate(env, MODEL, base_url=f"{url}/v1", out=tmp_path / "chat", **GREEDY)
    assert (chat.failed, chat.mean_reward) == (0, 0.5)


def test_samples_differ_and_the_context_cuts_nothing_silently(url, tmp_path):
    tasks = ["Name an animal.", "Count on: " + "1 2 3 4 5 6 " * 18, "word " * CONTEXT]
    env = pg.Environment(tasks, reward=lambda rollout: 0)
    options = {"samples": 3, "max_tokens": 12, "temperature": 1.5}
    summary = pg.evaluate(env, MODEL, base_url=url, api="tokens", out=tmp_path, **options)
    assert summary.failed == 0
    free, cut = (found := turns(tmp_path))[:3], found[3:]
    assert len({turn.reply.content for turn in free}) == 3 and len(cut) == 3
    assert "context_limit" in {turn.stop for turn in cut}


def test_another_tokenizer_and_training_are_refused(url, tmp_path):
    with pytest.raises(pg.RunError, match="another tokenizer"):
        pg.evaluate("order-number", folder_of("llama"), base_url=url, api="tokens", out=tmp_path)
    with pytest.raises(pg.InputError, match="for evaluation only"):
        pg.train("order-number", MODEL, base_url=url, out=tmp_path)
