"""Every bundled environment passes `check`, and its reward and tools hold where check is blind."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

import pentagym as pg
from pentagym.environment.loading import bundled_names
from pentagym.envs import calculator, support_desk, text_to_sql, word_game
from pentagym.envs._shop_database import query


def rewards(env, script, tasks, folder):
    pg.evaluate(env, pg.ScriptedModel(script), tasks=tasks, out=folder)
    return [rollout.reward for rollout in pg.read_rollouts(folder)]


@pytest.mark.parametrize("name", [name for name in bundled_names() if name != "gsm8k"])
def test_it_passes_check(name):
    env = pg.load_environment(name)
    report = pg.check(env)
    # With four answers, one of them is always common enough for a note.
    expected = [("note", "imbalance")] if name == "stroop" else []
    assert [(each.level, each.name) for each in report.findings if each.level != "ok"] == expected
    assert report.eval_tasks >= 50
    assert report.scores["the reference"] == 1


def test_gsm8k_passes_check_on_a_folder_laid_out_like_the_hubs(tmp_path):
    (tmp_path / "data/main").mkdir(parents=True)
    for split, numbers in {"train": range(400, 420), "test": range(500, 505)}.items():
        rows = [
            {
                "question": f"A box holds {n} pens. How many are in 3 boxes?",
                "answer": f"They hold {n}*3 = <<{n}*3={n * 3}>>{n * 3} pens.\n#### {n * 3:,}",
            }
            for n in numbers
        ]
        (tmp_path / f"data/main/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = "[{split: train, path: main/train*}, {split: test, path: main/test*}]"
    card = f"---\nconfigs:\n- config_name: main\n  data_files: {files}\n---\n"
    (tmp_path / "data/README.md").write_text(card)
    # datasets reads its settings once, on import, hence a process of its own.
    output = subprocess.check_output(
        [sys.executable, "-m", "pentagym", "check", "gsm8k", "--arg=dataset=data", "--json"],
        cwd=tmp_path,
        env=os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"},
    )
    report = json.loads(output)
    assert {finding["level"] for finding in report["findings"]} == {"ok"}
    assert (report["eval_tasks"], report["scores"]["the reference"]) == (5, 1)


PENDING = next(task for task in support_desk.HELD_OUT if task.data["status"] == "pending")
LOOKUP, CANCEL, REFUND = (
    {"name": name, "arguments": {"order": PENDING.data["order"]}}
    for name in ("lookup", "cancel", "refund")
)


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ([LOOKUP, CANCEL, "Done."], 1),
        ([LOOKUP, "I cancelled it."], 0),
        ([LOOKUP, REFUND, "Done."], 0),
        ([REFUND, CANCEL, "Done."], 0),
        ([[CANCEL, REFUND], "Done."], 0),
        ([CANCEL, CANCEL, "Done."], 0),
        ([LOOKUP, CANCEL, ""], 0),
        ([LOOKUP, CANCEL, LOOKUP, LOOKUP], 0),
    ],
)
def test_the_desk_pays_for_one_right_action_and_a_reply(tmp_path, script, reward):
    assert rewards(support_desk.env, script, [PENDING], tmp_path) == [reward]


def test_no_one_action_passes_many_of_the_desks_tasks():
    for tasks in support_desk.TRAINING, support_desk.HELD_OUT:
        assert max(Counter(task.data["status"] for task in tasks).values()) < 0.4 * len(tasks)


def test_the_customer_gives_the_number_only_when_asked(tmp_path):
    env = pg.load_environment("support-desk-user")
    task = next(task for task in env.eval_tasks if task.id == PENDING.id)
    assert str(task.data["order"]) not in task.prompt
    script = ["Which order is it?", LOOKUP, CANCEL, "Done."]
    assert rewards(env, script, [task], tmp_path / "asks") == [1]
    [rollout] = pg.read_rollouts(tmp_path / "asks")
    assert rollout.messages[3].content == f"It is order {task.data['order']}."
    assert rewards(env, ["Hello.", *script], [task], tmp_path / "greets") == [0]


def test_the_calculator_is_exact():
    sums = {"0.1 + 0.2": "0.3", "-(2 + 3) * 4": "-20", "7 / 2": "3.5", "2**70": str(2**70)}
    assert {text: calculator.calculate(text) for text in sums} == sums


@pytest.mark.parametrize("text", ["9**9**9", "(9**99)**99", "len('a')", "'a' * 3", "1+" * 200])
def test_the_calculator_refuses_what_is_not_small_arithmetic(text):
    with pytest.raises(ValueError, match=r"power|digits|only numbers|characters"):
        calculator.calculate(text)


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM orders",
        "ATTACH ':memory:' AS other",
        "PRAGMA table_info(orders)",
        "SELECT 1; SELECT 2",
        "SELECT random()",
        "SELECT * FROM orders, products",
        "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT COUNT(*) FROM n",
    ],
)
def test_only_a_bounded_select_runs(sql):
    with pytest.raises(ValueError, match=r"authorized|one statement|rows|too long"):
        query(sql, 0)


def test_sql_is_graded_by_its_results_on_unseen_data(tmp_path):
    task = next(text_to_sql.make_tasks())
    [(seen,)] = query(task.answer, 0)
    same = f"Here:\n```sql\n{task.answer.replace('COUNT(*)', 'count(id)')};\n```"
    assert rewards(text_to_sql.env, [same], [task], tmp_path / "same") == [1]
    assert rewards(text_to_sql.env, [f"SELECT {seen}"], [task], tmp_path / "seen") == [0]


def test_no_sql_task_is_solved_by_a_constant():
    for task in text_to_sql.make_tasks():
        first, *others = text_to_sql.SEEDS
        seen = Counter(query(task.answer, first))
        assert any(Counter(query(task.answer, seed)) != seen for seed in others), task.prompt


def test_clues_count_a_letter_once():
    clues = [
        word_game.clue(*pair) for pair in [("moon", "moth"), ("deer", "reed"), ("soap", "yard")]
    ]
    assert clues == ["G G - -", "Y G G Y", "- - Y -"]


def test_every_held_out_word_game_can_be_won_without_peeking(tmp_path):
    env = word_game.env
    assert not {task.answer for task in env.tasks} & {task.answer for task in env.eval_tasks}
    played = rewards(env, lambda messages: env.reference(None, messages), None, tmp_path)
    assert played == [1] * 100
