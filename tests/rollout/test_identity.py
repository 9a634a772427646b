import pytest

import pentagym as pg
from pentagym.rollout.identity import describe_environment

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
