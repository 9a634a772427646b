"""The trainer bridges against scripted generators. compat/ has the real trainers."""

import asyncio
import json
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace as Fields

import pyarrow.parquet
import pytest
import yaml
from chat_tokenizers import make_tokenizer, template_of, tokenizer_of
from hypothesis import given
from hypothesis import strategies as st

import pentagym as pg
from pentagym.bridges import trl, unsloth, verl
from pentagym.bridges.trainers import versions
from pentagym.bridges.trainers.dataset import Catalog
from pentagym.bridges.trainers.rows import LengthLimits, RowSampler, renderer_for
from pentagym.bridges.verl import agent_loop
from pentagym.core import secrets
from pentagym.core.errors import LimitReached
from pentagym.harness.agents.link import move_last
from pentagym.models.protocols import Sampling
from pentagym.reward.group import score_together
from pentagym.system.peers import version_of

TOKENIZER = tokenizer_of("hermes")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call><|im_end|>'
TASKS = [pg.Task("What is 2 + 3?", 5), pg.Task("What is 1 + 1?", 2)]


def add(a: int, b: int) -> str:
    """Add."""
    return f"sum={a + b}"


def correct(rollout):
    return float(rollout.reply == rollout.task.answer)


def fails_on_sample_1(rollout):
    if rollout.sample == 1:
        raise pg.Failure("down")
    return 10 + rollout.sample


class Ranked:
    needs_group = True

    async def __call__(self, rollout):
        return await score_together(self.score, rollout)

    async def score(self, rollouts):
        return [pg.Score(10 * len(rollouts) + rollout.sample) for rollout in rollouts]


def env_of(harness=None, reward=correct, **more):
    return pg.Environment(TASKS, harness=harness, reward=reward, **more)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def reply_to(prompt):
    text = TOKENIZER.decode(prompt)
    return encode(CALL if "Add." in text and "sum=" not in text else "5<|im_end|>")


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    found = {name: version_of(name) for name in ("trl", "unsloth", "verl")}
    missing = versions.metadata.PackageNotFoundError

    def version(name):
        if name not in found:
            raise missing
        return found[name]

    monkeypatch.setattr(versions, "metadata", Fields(version=version, PackageNotFoundError=missing))
    return found


def settings(**changes):
    usual = {"temperature": 0.8, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
    vllm = {"vllm_structured_outputs_regex": None, "vllm_importance_sampling_correction": True}
    return Fields(**usual | vllm | {"use_vllm": False, "generation_kwargs": None} | changes)


class Trainer:
    """What the bridge uses of GRPOTrainer."""

    def __init__(self, context=4096, **changes):
        config = Fields(get_text_config=lambda: Fields(max_position_embeddings=context))
        self.model, self.state = Fields(training=True, config=config), Fields(global_step=0)
        self.accelerator = Fields(process_index=0, num_processes=1, unwrap_model=lambda m: m)
        self.args = settings()
        self.generation_config = Fields(max_new_tokens=999, eos_token_id=[])
        self.processing_class, self.eos_token_ids = TOKENIZER, [TOKENIZER.eos_token_id]
        self.tools = self.environment_factories = self.chat_template_kwargs = None
        self.reward_funcs = [trl.Bridge(env_of()).reward]
        self.use_vllm, self.max_completion_length = False, 999
        self.num_generations, self.context, self.batches = 2, context, []
        vars(self).update(changes)

    def _generate_single_turn(self, prompts, images, fields, copies):
        limit = self.generation_config.max_new_tokens
        assert threading.current_thread() is threading.main_thread()
        assert max(map(len, prompts)) + limit <= self.context
        self.batches.append(prompts)
        return [(reply_to(prompt) + encode("padding"))[:limit] for prompt in prompts], None


def roll(env, trainer=None, kind=trl.Bridge, **more):
    gym, trainer = kind(env, **more), trainer or Trainer()
    prompts = [row["prompt"] for row in gym.dataset() for _ in range(2)]
    try:
        out = gym.rollout(prompts, trainer)
    finally:
        gym.close()
    return out | {"rewards": gym.reward(pentagym=out["pentagym"], log_metric=lambda *_: None)}


def test_trl_gets_whole_rollouts_in_batches_with_tool_output_masked():
    out = roll(env_of(pg.ToolLoop([add])), trainer := Trainer())
    ids, mask = out["completion_ids"][0], out["env_mask"][0]
    assert [i for i, m in zip(ids, mask, strict=True) if m] == encode(f"{CALL}5<|im_end|>")
    assert "sum=5" in TOKENIZER.decode([i for i, m in zip(ids, mask, strict=True) if not m])
    assert out["prompt_ids"][0] + ids[:-2] in trainer.batches[-1]
    assert out["rewards"] == [1, 1, 0, 0] and len(trainer.batches[0]) == 4
    assert trainer.generation_config.max_new_tokens == 999
    assert ids[-1] in trainer.eos_token_ids


def test_a_failure_has_no_reward_and_nothing_to_train_on(caplog):
    out = roll(env_of(reward=fails_on_sample_1))
    assert out["rewards"] == [10, None, 10, None] and out["env_mask"][1] == [0]
    assert "reward_failed: down" in caplog.text


def crashes_on_sample_0(rollout):
    return -3 / rollout.sample


def test_a_crash_is_trained_on_at_the_lowest_reward():
    out = roll(env_of(reward=crashes_on_sample_0))
    assert out["rewards"] == [-3] * 4 and all(map(any, out["env_mask"]))
    assert roll(env_of(reward=lambda rollout: 3 / rollout.sample))["rewards"] == [0, 3, 0, 3]
    assert plain_rewards(env_of(reward=crashes_on_sample_0), "abc")[1] == [-3, -3, -1.5] * 2


def test_a_reward_that_always_crashes_stops_the_run():
    gym = trl.Bridge(env_of(reward=lambda rollout: 1 / 0))
    with pytest.raises(pg.RunError, match="ZeroDivisionError"):
        gym.rollout([gym.dataset()[0]["prompt"]] * 12, Trainer())


def test_a_group_reward_sees_each_group_whole_even_one_rollout_at_a_time():
    assert roll(env_of(reward=Ranked()), concurrency=1)["rewards"] == [20, 21, 20, 21]
    with pytest.raises(pg.InputError, match="split them between processes"):
        roll(env_of(reward=Ranked()), Trainer(num_generations=8))


async def rewrites(episode):
    await episode.chat("One question.")
    await episode.chat("Another.")


async def asks_twice_at_once(episode):
    await asyncio.gather(episode.chat("One question."), episode.chat("Another."))


async def rewrites_through_the_gateway(episode):
    import aiohttp

    async with episode.connect() as link, aiohttp.ClientSession() as client:
        for text in ("One question.", "Another."):
            body = {"model": "any", "messages": [{"role": "user", "content": text}]}
            key = {"Authorization": f"Bearer {link.api_key}"}
            await client.post(f"{link.base_url}/chat/completions", json=body, headers=key)


@pytest.mark.parametrize("harness", [rewrites, asks_twice_at_once, rewrites_through_the_gateway])
def test_a_branched_rollout_is_refused(harness):
    with pytest.raises(pg.InputError, match="branched"):
        roll(env_of(harness))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": [add]}, "ignores the bridge's mask"),
        ({"reward_funcs": [correct, correct]}, "pg.Rubric"),
        ({"reward_funcs": [correct]}, "pg.Rubric"),
        ({"args": settings(use_vllm=True, vllm_structured_outputs_regex="5")}, "structured"),
    ],
)
def test_settings_that_would_train_wrongly_are_refused(changes, message):
    with pytest.raises(pg.InputError, match=message):
        roll(env_of(), Trainer(**changes))


@pytest.mark.parametrize(
    ("changes", "warned"),
    [
        ({"top_k": -1, "generation_kwargs": {"temperature": 0.8}}, []),
        ({"top_p": 0.9, "repetition_penalty": 1.1}, ["top_p=0.9,", "repetition_penalty=1.1,"]),
        ({"generation_kwargs": {"temperature": 1, "top_k": 5}}, ["temperature=1,", "top_k=5,"]),
    ],
)
def test_sampling_that_trl_does_not_score_gets_a_warning(changes, warned, caplog):
    roll(env_of(), Trainer(args=settings(**changes)))
    assert [message.split()[1] for message in caplog.messages] == warned


def test_an_agent_that_answers_with_an_earlier_reply_is_still_one_row():
    async def checks_its_answer(episode):
        first = await episode.chat("One question.")
        await episode.chat(
            [pg.Message("user", "One question."), first, pg.Message("user", "Sure?")]
        )
        move_last(episode.rollout, 0)  # as when a program prints its first reply

    out = roll(env_of(checks_its_answer))
    assert out["env_mask"][0][:3] == [1, 1, 0] and sum(out["env_mask"][0]) == 4


def test_a_training_row_never_plays_a_held_out_task_that_hashes_the_same():
    train, held_out = ([pg.Task("Play.", data={"game": lambda n=n: n})] for n in (1, 2))
    env = pg.Environment(train, eval_tasks=held_out, reward=lambda r: r.task.data["game"]())
    assert roll(env)["rewards"] == [1, 1]


@pytest.mark.parametrize("make", [trl.Bridge, lambda env: unsloth.SingleTurn(env, TOKENIZER)])
def test_held_out_tasks_are_left_out_of_the_training_rows(make, caplog):
    for held_out, left_out in [(["What is 4 + 4?"], 0), (TASKS[1:], 1)]:
        gym = make(env_of(eval_tasks=held_out))
        assert (len(gym.dataset()), len(gym.dataset("eval"))) == (2 - left_out, 1)
        gym.close()
        assert caplog.text.count("are held-out tasks too") == left_out


def test_the_example_holds_its_tasks_out():
    env = pg.load_environment(Path(__file__).parents[2] / "examples/trainers/one_word.py")
    trained, held_out = ({task.prompt for task in tasks} for tasks in (env.tasks, env.eval_tasks))
    assert len(held_out) == 48 and not trained & held_out


def test_a_full_row_ends_the_rollout_on_the_models_turn(caplog):
    out = roll(env_of(pg.ToolLoop([add])), Trainer(max_completion_length=len(encode(CALL)) + 5))
    assert out["completion_ids"] == [encode(CALL)] * 4 and out["rewards"] == [0] * 4
    assert caplog.text.count("filled the trainer's response length") == 1


def test_prompts_near_the_end_of_the_context_still_share_a_batch():
    env = pg.Environment(["a", "a" * 60, "a" * 200], reward=lambda rollout: 1)
    out = roll(env, trainer := Trainer(context=150))
    assert out["rewards"] == [1, 1, 1, 1, None, None] and len(trainer.batches) == 1
    assert "the model's context allows 149" in out["pentagym"][4]["error"]


def test_a_reply_that_the_batchs_limit_cuts_off_goes_on_in_the_next_round():
    def count_on(prompts, *_):
        limit = trainer.generation_config.max_new_tokens
        assert max(map(len, prompts)) + limit <= 150
        return [[at % 7 for at in range(len(p), len(p) + limit)] for p in prompts], None

    trainer = Trainer(context=150, _generate_single_turn=count_on)
    out = roll(pg.Environment(["a", "a" * 60], reward=lambda rollout: 1), trainer)
    for prompt, ids in zip(out["prompt_ids"], out["completion_ids"], strict=True):
        assert ids == [at % 7 for at in range(len(prompt), 150)]


def test_an_environment_stays_open_between_steps_and_cleans_up_if_the_generator_fails():
    events = []

    class Harness:
        async def __call__(self, episode):
            episode.resources.callback(events.append, "released")
            await episode.chat("Hello")

        def close(self):
            events.append("closed")

    gym, trainer = trl.Bridge(env_of(Harness())), Trainer()
    prompts = [gym.dataset()[0]["prompt"]]
    gym.rollout(prompts, trainer)
    trainer._generate_single_turn = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        gym.rollout(prompts, trainer)
    assert events == ["released", "released", "closed"]


def test_rows_from_elsewhere_are_refused():
    gym = trl.Bridge(env_of())
    edited = trl.Bridge(pg.Environment([pg.Task("What is 2 + 3?", 6)], reward=correct))
    for prompt, message in [("Hi", "no pentagym_task"), (edited.dataset()[0]["prompt"], "changed")]:
        with pytest.raises(pg.InputError, match=message):
            gym.rollout([prompt], Trainer())
    with pytest.raises(pg.InputError, match="pass rollout_func"):
        gym.reward(log_metric=print, completions=["5"])
    with pytest.raises(pg.InputError, match="no eval_tasks"):
        gym.dataset("eval")
    with pytest.raises(pg.InputError, match="Did you mean eval"):
        gym.dataset("evals")


def test_a_mixtures_weights_become_its_share_of_the_rows():
    parts = {"a": env_of(), "b": pg.Environment(list("uvwxyz"), reward=correct)}
    ids = [task.id for task in Catalog(pg.mix(parts, weights={"a": 2})).tasks("train")]
    assert Counter(id_[0] for id_ in ids) == {"a": 12, "b": 6} and len(set(ids)) == 8
    with pytest.raises(pg.InputError, match="Bring the weights closer"):
        Catalog(pg.mix(parts, weights={"b": 1e-9})).tasks("train")


def test_the_trainers_template_options_reach_the_prompt():
    tokenizer = make_tokenizer("{{ mood }}" + template_of("hermes"))
    ids = renderer_for(tokenizer, options={"mood": "calm"}).prompt_ids(TASKS[0].messages)
    assert tokenizer.decode(ids).startswith("calm") and "apply_chat_template" not in vars(tokenizer)


IDS = st.lists(st.integers(0, 5), min_size=1, max_size=8)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=5), st.integers(1, 30), st.integers(1, 9))
def test_a_row_fits_and_holds_exactly_what_was_sampled(script, length, max_tokens):
    replies, ids, drawn = iter(script), [], []

    async def generate(prompt, limit):
        reply = next(replies)[1]
        return reply, [-1.0 - id_ for id_ in reply]

    sampler = RowSampler(generate, LengthLimits(32, 8, length, ""), TASKS[0])

    async def play():
        for new, _ in script:
            try:
                got = await sampler.sample(ids + new, Sampling(max_tokens), frozenset([0]))
            except LimitReached:
                return
            assert len(got.ids) <= max_tokens and 0 not in got.ids[:-1]
            assert (got.stop == "end") == (got.ids[-1] == 0)
            ids.extend(new + got.ids)
            drawn.extend(got.ids)

    asyncio.run(play())
    row = sampler.row()
    assert row.prompt_ids + row.response_ids == ids and row.mask[-1] == 1
    assert len(row.response_ids) <= length and len(ids) <= 32
    pairs = list(zip(row.response_ids, row.mask, strict=True))
    assert [id_ for id_, mask in pairs if mask] == drawn
    assert row.logprobs == [(-1.0 - id_) * mask for id_, mask in pairs]


@pytest.mark.parametrize(
    ("kind", "package", "version", "message"),
    [
        (trl.Bridge, "trl", version_of("trl-old"), f"{version_of('trl-old')} is installed"),
        (trl.Bridge, "trl", "2.0.0", "2.0.0 is installed"),
        (unsloth.Bridge, "unsloth", version_of("unsloth-old"), "SingleTurn"),
    ],
)
def test_an_unsupported_version_is_refused(kind, package, version, message, installed, monkeypatch):
    installed[package] = version
    with pytest.raises(pg.InputError, match=message):
        kind(env_of())
    monkeypatch.setenv("PENTAGYM_ANY_VERSION", "1")
    assert len(kind(env_of()).dataset()) == 2
    del installed[package]
    with pytest.raises(pg.InputError, match="not installed"):
        kind(env_of())


def test_a_supported_version_that_was_not_tested_gets_one_warning(installed, caplog):
    trl.Bridge(env_of())
    assert not caplog.messages
    installed["trl"] = f"{version_of('trl')}.1"
    trl.Bridge(env_of()), trl.Bridge(env_of())
    (warning,) = caplog.messages
    assert f"trl {installed['trl']} is installed" in warning and "pentagym compat" in warning


def test_unsloth_is_refused_a_pad_token_that_conversations_use():
    tokenizer = make_tokenizer(template_of("hermes"))
    tokenizer.pad_token = "[INST]"
    assert roll(env_of(), Trainer(processing_class=tokenizer), unsloth.Bridge)["rewards"][0] == 1
    tokenizer.pad_token = "<|im_end|>"
    with pytest.raises(pg.InputError, match="pad token"):
        roll(env_of(), Trainer(processing_class=tokenizer), unsloth.Bridge)


def plain_rewards(env, replies):
    gym = unsloth.SingleTurn(env, TOKENIZER)
    try:
        rows = gym.dataset()[[at for at in range(2) for _ in replies]]
        ids = [encode(reply) for reply in replies] * 2
        return rows["prompt"], gym.reward(prompts=rows["prompt"], completion_ids=ids, **rows)
    finally:
        gym.close()


def test_a_plain_reward_scores_the_rollout_that_the_harness_would_have_had():
    env = env_of(
        pg.ToolLoop(system="Be brief."), lambda r: correct(r) + 2 * (r.status == "finished")
    )
    prompts, rewards = plain_rewards(env, ["<think>6?</think>5<|im_end|>", "5", "6<|im_end|>"])
    assert prompts[0][0] == {"role": "system", "content": "Be brief."}
    assert rewards == [3, 1, 2, 2, 0, 2]


def test_a_plain_reward_reads_no_further_than_the_end_of_the_turn():
    assert plain_rewards(env_of(), ["5<|im_end|>\nmore</s>", "5<|im_end|>6"])[1] == [1, 1, 0, 0]


def test_a_plain_reward_gives_a_failure_its_groups_mean_and_takes_group_rewards():
    assert plain_rewards(env_of(reward=fails_on_sample_1), "abc")[1] == [10, 11, 12] * 2
    assert plain_rewards(env_of(reward=Ranked()), "abc")[1] == [30, 31, 32] * 2
    with pytest.raises(pg.RunError, match="Every rollout"):
        plain_rewards(env_of(reward=lambda rollout: 1 / 0), "ab")


async def never_the_same(episode):
    await episode.chat(str(episode.task.prompt) + episode.rollout.phase)


@pytest.mark.parametrize(
    ("harness", "message"),
    [(pg.ToolLoop([add]), "has tools"), (rewrites, "again"), (never_the_same, "another prompt")],
)
def test_a_plain_reward_refuses_more_than_one_fixed_prompt(harness, message):
    with pytest.raises(pg.InputError, match=message):
        plain_rewards(env_of(harness), "ab")


ENV_FILE = """
import pentagym as pg
from pentagym.system.peers import version_of

def env(word="hi", failures=0, grouped=False, api_key=None):
    left = [failures]

    def reward(rollout):
        left[0] -= 1
        if left[0] >= 0:
            raise ValueError() if word == "crash" else pg.Failure("down")
        return 1

    reward.needs_group = grouped
    return pg.Environment([word], eval_tasks=["held \\ud800 out"], reward=reward)
"""


@pytest.fixture
def exported(tmp_path, monkeypatch):
    (tmp_path / "it.py").write_text(ENV_FILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        sys.modules, agent_loop._AGENT_LOOP, Fields(AgentLoopOutput=Fields, AgentLoopMetrics=dict)
    )

    def export(stop_reason="completed", tokenizer=TOKENIZER, reply=reply_to, **arguments):
        async def generate(request_id, *, prompt_ids, sampling_params):
            ids = reply(prompt_ids)
            return Fields(token_ids=ids, log_probs=None, stop_reason=stop_reason, extra_fields={})

        verl.write("it.py", arguments, "out")
        monkeypatch.chdir("out")  # a worker starts somewhere else
        (entry,) = yaml.safe_load((tmp_path / "out/agent_loop.yaml").read_text())
        lengths = Fields(prompt_length=200, response_length=50, max_model_len=None)
        config = Fields(config=Fields(data={}, actor_rollout_ref=Fields(rollout=lengths)))
        server = Fields(generate=generate)
        given = entry | {"trainer_config": config, "server_manager": server, "tokenizer": tokenizer}

        async def sessions(count, row):
            """As the default trainer's worker runs a prompt."""
            runs = [
                verl.AgentLoop(**given).run({}, **row, uid="a", session_id=n) for n in range(count)
            ]
            return await asyncio.gather(*runs, return_exceptions=True)

        def run(count=None, split="train"):
            (row,) = pyarrow.parquet.read_table(f"{split}.parquet").to_pylist()
            work = sessions(count, row) if count else verl.AgentLoop(**given).run({}, **row)
            return asyncio.run(work)

        return entry, run

    return export


def test_arguments_reach_verls_workers_as_text(exported):
    word = "it's ${oc.env:HOME}: é\n#"
    entry, run = exported(word=word)
    assert "$" not in entry["environment"]
    assert json.loads(entry["environment"])["arguments"] == {"word": word}
    output = run()
    assert word in TOKENIZER.decode(output.prompt_ids) and output.response_logprobs is None


def test_a_mistyped_limit_in_verls_yaml_gets_a_suggestion():
    given = {"trainer_config": Fields(config=Fields(data={})), "limits": {"tool_timout": 1}}
    with pytest.raises(pg.InputError, match="Did you mean tool_timeout"):
        verl.AgentLoop(environment="", server_manager=None, tokenizer=None, **given)


def test_verls_export_counts_a_repeated_task_once(tmp_path):
    (tmp_path / "it.py").write_text(
        "import pentagym as pg\n"
        "part = pg.Environment(['a'], reward=lambda rollout: 1)\n"
        "env = pg.mix({'a': part, 'b': part}, weights={'a': 3})\n"
    )
    assert verl.write(tmp_path / "it.py", out=tmp_path / "out").tasks == 2
    assert pyarrow.parquet.read_table(tmp_path / "out/train.parquet").num_rows == 4


def test_verls_default_trainer_is_given_nothing_for_a_failure(exported):
    _, run = exported(failures=1)
    assert [output and output.reward_score for output in run(3)] == [[], 1, 1]
    assert run(1)[0].reward_score == 1


@pytest.mark.parametrize("failures", [2, 3])
def test_a_group_with_no_baseline_left_fails_as_a_whole(exported, failures):
    error, *others = exported(failures=failures)[1](3)
    assert f"{3 - failures} of 3 rollouts" in str(error) and others == [[], []]


def test_a_held_out_rollout_needs_no_baseline(exported):
    outputs = exported(failures=2)[1](3, "eval")
    assert [output and output.reward_score for output in outputs] == [[], [], 1]


def test_a_reply_that_ends_on_a_stop_id_of_the_models_is_whole(exported, tmp_path):
    tokenizer = make_tokenizer(template_of("hermes"))
    tokenizer.name_or_path = str(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": encode("[INST]")}))
    _, run = exported(tokenizer=tokenizer, reply=lambda _: encode("5[INST]"))
    assert run().extra_fields["reward_extra_info"] == {"cut_short": 0}


def test_verls_older_trainer_gets_a_retry_and_then_an_error_but_never_a_zero(exported):
    _, run = exported(failures=5)
    with pytest.raises(pg.RunError, match="failed 3 times"):
        run()
    assert run().reward_score == 1


def test_verl_trains_on_a_crash_until_most_rollouts_crash(exported):
    _, run = exported(word="crash", failures=100)
    outputs = run(3)
    assert [output.reward_score for output in outputs] == [0, 0, 0]
    assert all(any(output.response_mask) for output in outputs)
    with pytest.raises(pg.RunError, match="51 of the last 51 rollouts crashed"):
        for _ in range(100):
            run()


def test_an_aborted_request_is_a_failure(exported):
    with pytest.raises(pg.RunError, match="aborted the request"):
        exported("aborted")[1]()


def test_what_verl_cannot_take_is_refused_before_anything_is_written(exported, tmp_path):
    secrets.remember("sk-trainers-0123456789")
    for arguments, message in [
        ({"grouped": True}, "compares a task's samples"),
        ({"word": "sk-trainers-0123456789"}, "key or password"),
        ({"word": "http://me:hunter2@127.0.0.1/"}, "password"),
        ({"api_key": "never-given-to-pentagym"}, "key or password"),
        ({"word": object()}, "must be JSON"),
    ]:
        with pytest.raises(pg.InputError, match=message):
            exported(**arguments)
    with pytest.raises(pg.InputError, match="give its address"):
        verl.write(env_of())
    with pytest.raises(pg.InputError, match="exists already"):
        verl.write("it.py", out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["it.py"]
