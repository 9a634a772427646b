import pytest

import pentagym as pg
from pentagym import export, rescore
from pentagym.core.rollout import Turn
from pentagym.runs.folder import RunFolder
from pentagym.runs.logs import conversations
from pentagym.runs.summary import Tally

HI, HELLO = pg.Message("user", "Hi"), pg.Message("assistant", "Hello")


@pytest.fixture
def run(tmp_path):
    turns = [Turn(None, (HI,), HELLO, from_history=True), Turn(0, (HI,), HELLO, model="big")]
    rollout = pg.Rollout(conversations.logged_task([HI, HELLO]), turns=turns, cost=0.5)
    rollout.inferred_tools, rollout.source = ("look",), "a.jsonl, line 1"
    with RunFolder(tmp_path / "run", conversations.KIND, {"files": 1}, {}) as folder:
        folder.append(rollout)
    assert list(pg.read_rollouts(folder.path)) == [rollout]
    return folder.path


def test_a_conversation_without_a_score_is_unscored_not_failed(run, tmp_path):
    tally = Tally(1)
    tally.add(*pg.read_rollouts(run))
    summary = tally.summary(0, "")
    assert (summary.rollouts, summary.failed, summary.unscored) == (0, 0, 1)
    assert export(run, "chat", out=tmp_path / "chat.jsonl").rows == 1
    again = rescore(run, lambda rollout: 1, out=tmp_path / "again")
    assert (again.old_failed, again.old_unscored, again.mean_reward) == (0, 1, 1)


def test_other_logs_do_not_pass_for_a_retry_of_a_failed_run(run):
    with pytest.raises(pg.InputError, match="different run"):
        RunFolder(run, conversations.KIND, {"files": 2}, {})


def test_repeats_of_a_task_share_its_id():
    def task(system, question, answer):
        asked = [pg.Message("system", system), HELLO, pg.Message("user", question)]
        return conversations.logged_task([*asked, pg.Message("assistant", answer), HI])

    first = task("It is 2025-01-02 09:30:00.", "Fly on 2025-03-01", "Yes")
    assert len(first.prompt) == 3
    assert first.id == task("It is 2025-01-03 11:05:09.", "Fly on 2025-03-01", "No").id
    assert first.id != task("It is 2025-01-02 09:30:00.", "Fly on 2025-03-02", "Yes").id
    assert conversations.logged_task([HELLO, HELLO]).prompt == (HELLO,)
    assert task("Help", "Café  now", "Yes").id == task("Help", "Cafe\u0301\xa0now\n", "No").id
    assert conversations.logged_task([HI], "7").id == "7"
