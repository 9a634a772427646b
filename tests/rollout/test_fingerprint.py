import inspect
import textwrap

import pytest

import pentagym as pg
from pentagym.core.description import Description, Digest
from pentagym.environment.loading import import_file
from pentagym.rollout.fingerprint import describe_environment, describe_tasks, digest, name_stages

TOOL = "class Box:\n  @pg.tool\n  def look(self): return self._SIZE\n"
EDITS = [
    "import functools\n@functools.wraps(pg.reward.exact_match)\ndef reward(r): return @@",
    "limit = @@\ndef reward(r): return len(r.reply) < limit",
    "WEIGHTS = {'a': @@}\ndef reward(r): return WEIGHTS[r.reply]",
    "close = pg.reward.number_close(abs=@@)\ndef reward(r): return close(r)",
    "WORD = re.compile('a' * 300 + str(@@))\ndef reward(r): return bool(WORD.match(r.reply))",
    "reward = pg.Rubric({\n  lambda r: r.reply in ('a', '@@'): 1,\n})",
    "reward = pg.Rubric({\n  lambda r: all(c == '@@' for c in r.reply): 1,\n})",
    "reward = pg.Rubric([\n  lambda r: len(r.reply)\n  + @@,\n])",
    "system = 'Say @@.'\nasync def harness(e): await e.chat(system)",
    "loop = pg.ToolLoop(system='@@')\nasync def harness(e): await loop(e)",
    TOOL + "  _SIZE = @@\nharness = pg.ToolLoop([Box])",
    TOOL + "  @property\n  def full(self): return @@\nharness = pg.ToolLoop([Box])",
    "Size = typing.Literal[@@]\ndef pick(size: Size): pass\nharness = pg.ToolLoop(pick)",
    "class Own(pg.ToolLoop): pass\nharness = Own(max_turns=@@)",
    "reward = pg.reward.unit_tests(lambda task: 'assert @@')",
]


def load(folder, text):
    folder.mkdir()
    (folder / "env.py").write_text(
        f"import re, typing\nimport pentagym as pg\nreward, harness = len, None\n{text}\n"
        "env = pg.Environment(['a'], reward=reward, harness=harness)\n"
    )
    return pg.load_environment(folder / "env.py")


@pytest.mark.parametrize("text", EDITS)
def test_an_edit_is_noticed_and_a_comment_is_not(text, tmp_path):
    first, commented, edited = (
        describe_environment(load(tmp_path / name, start + text.replace("@@", value)))
        for name, start, value in [("a", "", "1"), ("b", "# Hello.\n", "1"), ("c", "", "2")]
    )
    assert first == commented
    assert first.pop("source_files") != edited["source_files"]
    assert any(Digest(first[key]) != edited[key] for key in first)


def test_counters_and_caches_that_change_in_a_run_do_not_stop_it_resuming(tmp_path):
    text = "calls, SEEN = 0, []\ndef reward(r):\n  global calls\n  calls += 1\n  SEEN.append(r)\n"
    env, model = load(tmp_path / "a", text + "  return calls"), pg.ScriptedModel("Hi.")
    means = [pg.evaluate(env, model, samples=n, out=tmp_path / "run").mean_reward for n in (1, 2)]
    assert means == [1, 1.5]


def test_a_scripted_user_is_known_by_its_script():
    def of(line):
        harness = pg.ToolLoop(user=pg.SimulatedUser(pg.ScriptedModel([line])))
        return describe_environment(pg.Environment(["a"], reward=len, harness=harness))

    assert of("Hi.") == of("Hi.") != of("Bye.")


def test_tasks_that_code_makes_are_named_after_its_file_also_when_split(tmp_path):
    env = load(tmp_path / "a", "")
    train, held_out = pg.tasks.split(env.tasks)
    sources = env.tasks, train, held_out, pg.tasks.split(train)[1]
    assert {name_stages(env, tasks)["tasks_name"] for tasks in sources} == {"env"}
    of_file = pg.tasks.split("sums.jsonl")[0]
    assert name_stages(env, of_file)["tasks_name"] == "the training side of sums.jsonl"


def test_pythons_own_code_counts_by_name_so_that_an_upgrade_changes_nothing():
    assert digest(inspect.Parameter) == digest("Parameter")
    assert digest(textwrap.dedent) == digest("dedent")


def test_digests_are_compared_in_the_newest_version_that_both_hold():
    a, b, c = (letter * 16 for letter in "abc")
    new = Digest(f"v2:{a} v1:{b}")
    assert new == b and Digest(b) == new and new == f"v2:{a} v1:{c}"
    assert new != a and new != f"v2:{c} v1:{b}" and new != None  # noqa: E711
    assert Digest(f"loss {b}") == f"loss {new}" != Digest(f"other {b}")
    assert len({new, Digest(b)}) == 1


def test_a_new_argument_counts_in_every_version_once_it_is_set(monkeypatch):
    loop = pg.ToolLoop()
    before, arguments = digest(loop), loop.__fingerprint__().arguments

    def with_added(value):
        description = Description("ToolLoop", **arguments, added=value)
        monkeypatch.setattr(pg.ToolLoop, "__fingerprint__", lambda self: description)
        return digest(loop)

    assert with_added(None) == before
    assert not set(with_added(1).split()) & set(before.split())


BUILT_ON_OURS = """
import functools, pentagym as pg
from pentagym import reward as r
model=pg.ScriptedModel(["Hi."])
class U(pg.SimulatedUser):
    def __init__(self, n):
        self.n=n
        super().__init__(model)
class M(pg.MCP): pass
class SB(pg.Sandbox): pass
def wrap(inner, seen=None):
    seen = seen or [1]
    @functools.wraps(inner)
    async def w(rollout): return await inner(rollout) + seen[0]
    return w
def default(x):
    def f(rollout, k=x): return 1
    return f
"""
FROM_THE_RELEASE = {
    "pg.ToolLoop(user=U(1))": "4aa5525aad1f32ff",
    'pg.ToolLoop([M(["x"])])': "137fd4b7810e811d",
    "wrap(r.unit_tests())": "dafeb3fadb0024d2",
    "wrap(r.number_close())": "00daecb6eb3521b0",
    "default(pg.Sandbox())": "8bec44a237562540",
    "default(SB())": "7c2b73f61700172e",
    "default(pg.evaluate)": "66530a08075b4e40",
}


def test_what_users_built_on_our_classes_has_the_digest_that_the_release_gave_it(tmp_path):
    (tmp_path / "own.py").write_text(BUILT_ON_OURS)
    names = vars(import_file(tmp_path / "own.py"))
    found = {case: Digest(digest(eval(case, names))) for case in FROM_THE_RELEASE}
    assert found == FROM_THE_RELEASE


@pytest.mark.parametrize("make", [pg.reward.judge_reference, pg.SimulatedUser])
def test_a_helping_models_extra_body_counts_but_not_a_key_in_it(make):
    def of(**extra):
        return digest(make(pg.Endpoint("m", "http://localhost/v1", extra_body=extra or None)))

    low, high = of(reasoning_effort="low"), of(reasoning_effort="high")
    assert Digest(low) != high and Digest(low) != of()
    assert Digest(of().partition("v1:")[2]) != low  # as the first release stored it
    assert of(api_key="k1" * 12) == of(api_key="k2" * 12)


def test_an_image_counts_by_its_content_and_not_by_how_it_is_held():
    def digests(name):
        image = pg.Image.from_url(f"https://image.invalid/{name}")
        shown = pg.Message.of("user", "Like this:", image)

        async def harness(episode):
            await episode.chat([shown, *episode.task.messages])

        tasks = [pg.Task(["What?", image])], [pg.Task("What?", data={"picture": image})]
        envs = [pg.Environment(each, reward=pg.reward.exact_match) for each in tasks]
        return [Digest(digest(harness)), *(describe_tasks(env) for env in envs)]

    assert digests("a") == digests("a")
    assert not any(a == b for a, b in zip(digests("a"), digests("b"), strict=True))
