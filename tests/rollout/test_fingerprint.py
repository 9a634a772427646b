import inspect
import textwrap

import pytest

import pentagym as pg
from pentagym.environment.loading import import_file
from pentagym.rollout.fingerprint import describe_environment, digest, name_stages

TOOL = "class Box:\n  @pg.tool\n  def look(self): return self._SIZE\n"
EDITS = [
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
]


def load(folder, text):
    folder.mkdir()
    (folder / "env.py").write_text(
        f"import re\nimport pentagym as pg\nreward, harness = len, None\n{text}\n"
        "env = pg.Environment(['a'], reward=reward, harness=harness)\n"
    )
    return pg.load_environment(folder / "env.py")


@pytest.mark.parametrize("text", EDITS)
def test_an_edit_is_noticed_and_a_comment_is_not(text, tmp_path):
    first, commented, edited = (
        describe_environment(load(tmp_path / name, start + text.replace("@@", value)))
        for name, start, value in [("a", "", "1"), ("b", "# Hello.\n", "1"), ("c", "", "2")]
    )
    assert first == commented != edited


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


OWN = """
LIMIT = 80
def short(rollout): return len(rollout.reply) < LIMIT
def add(a: int, b: int = 1): return a + b
async def twice(episode): await episode.chat(episode.task.messages)
class Box:
    @pg.tool
    def look(self): return LIMIT
model = pg.ScriptedModel(["Hi."])
mixed = pg.mix({"one": pg.Environment(["a"], reward=short)})
"""
PINNED = {
    "mixed.harness": "6e9c83b7da1c9f72",
    "mixed.reward": "091a5764cb24cc24",
    "twice": "5b14d6aee0e6f0cb",
    "pg.ToolLoop()": "062ec46087f961b3",
    'pg.ToolLoop([add], system="Add.", max_turns=3)': "4a946fcded1bac4a",
    "pg.ToolLoop([Box])": "3b4546e1ced8866d",
    "pg.ToolLoop(pg.Workspace)": "91000bf52d1781e1",
    "pg.ToolLoop(user=pg.SimulatedUser(model))": "8905689291e3a3f8",
    'pg.Command(["agent"])': "cdc2e13a44c43f3f",
    "short": "b763a8fbc40ff87f",
    "pg.Rubric({short: 2, pg.reward.length_penalty(): 1})": "e1445b7bf36cc638",
    "pg.reward.number_close(abs=0.1)": "484b6491062262f3",
    "pg.reward.unit_tests()": "5ce59a96519b6226",
    "pg.reward.exact_match": "0475b0e5fca3cce4",
    "pg.reward.math_equal": "4138e67b681cdad8",
    "pg.Rubric([short, pg.reward.turn_penalty()], gates=[short])": "aec10af7d9559b8c",
    "pg.reward.final_state(short)": "397946b5b453716b",
    "pg.reward.judge_reference(model)": "4c6ded7d196c9507",
    'pg.reward.judge_rubric(model, "Kind.")': "1d5463cb3e84d0ad",
    "pg.reward.judge_group(model)": "2723a43521debcb0",
}


def test_digests_are_those_that_users_runs_hold(tmp_path):
    path = tmp_path / "own.py"
    path.write_text(f"import pentagym as pg\n{OWN}")
    names = vars(import_file(path))
    assert {code: digest(eval(code, names)) for code in PINNED} == PINNED, (
        "Every run.json holds such digests, and a run resumes only if they are the same. They "
        "cover the names of our classes, functions and attributes, private ones too. Undo the "
        "rename, or have rollout/fingerprint.py give the old digest. Do not change the values here."
    )
