import json
from dataclasses import asdict, replace
from html.parser import HTMLParser
from random import Random

import pytest
import typer
from logged_conversations import as_logged, calling, conversation, order_in, write_logs
from typer.testing import CliRunner

import pentagym as pg
from pentagym.analysis.compare import Arm, as_html, as_text, compare, compare_arms
from pentagym.cli.commands.compare import compare_command
from pentagym.core.errors import LimitReached
from pentagym.core.rollout import Turn, Usage
from pentagym.core.status import Status
from pentagym.runs.cost.prices import Prices
from pentagym.runs.folder import RunFolder


def rollout(task, reward, sample=0, reply="Done.", **fields):
    """A reward of None is an outage."""
    task = task if isinstance(task, pg.Task) else pg.Task(f"Do {task}.", id=str(task))
    said = pg.Message("assistant", reply) if isinstance(reply, str) else reply
    turns = [Turn(None, tuple(task.messages), said, usage=Usage(1000, 100))]
    if reward is None:
        return pg.Rollout(task, sample, turns, status=Status.MODEL_FAILED, **fields)
    return pg.Rollout(task, sample, turns, score=pg.Score(reward), **fields)


def played(rewards, **fields):
    return [rollout(task, reward, **fields) for task, reward in enumerate(rewards)]


def versus(old, new, **options):
    return compare_arms({"old": Arm(played(old)), "new": Arm(played(new))}, **options)


def saved(path, rollouts, kind="eval", **settings):
    with RunFolder(path, kind, {}, settings) as folder:
        for each in rollouts:
            folder.append(each)
        folder.save(seconds=1)
    return path


@pytest.mark.parametrize(
    ("old", "new", "decision"),
    [
        ([1] * 10, [1] * 10, "not enough data"),
        ([1] * 80, [1] * 80, "switch"),
        ([1] * 1000, [1] * 980 + [0] * 20, "switch"),
        ([1] * 100, [1] * 96 + [0] * 4, "not enough data"),
        ([1] * 30, [1] * 20 + [0] * 10, "do not switch"),
        ([1] + [0] * 15, [1] * 16, "switch"),
        ([0] * 12, [1] * 12, "not enough data"),
        ([0], [1], "not enough data"),
        ([1] * 200, [1] * 170 + [None] * 30, "not enough data"),
        ([1] * 20, [None] * 20, "not enough data"),
    ],
)
def test_the_verdict(old, new, decision):
    found = versus(old, new)
    assert found.verdict.decision == decision
    assert decision.capitalize() in as_text(found)
    assert decision.capitalize() in as_html(found)


def test_too_little_data_says_how_much_more_and_the_margin_counts():
    more = versus([1] * 10, [1] * 10).verdict.more_tasks
    assert 60 <= more <= 70
    assert versus([1] * (10 + more), [1] * (10 + more)).verdict.decision == "switch"
    assert versus([1] * 10, [1] * 10, margin=0.31).verdict.decision == "switch"
    assert versus([1] * 10, [1] * 10, margin=0).verdict.more_tasks is None


def test_failures_are_in_no_mean_and_no_pair():
    found = versus([1, 1, 0, 0], [None, 1, 1, 0])
    assert [(r.mean, r.scored, r.failed) for r in found.results] == [(0.5, 4, 0), (2 / 3, 3, 1)]
    (gap,) = found.differences
    assert (gap.mean, gap.tasks, gap.better, gap.worse) == (1 / 3, 3, 1, 0)
    assert "1 of 4 rollouts of new failed" in found.verdict.text


def test_more_samples_of_a_task_are_not_more_tasks():
    many = [rollout(task, task % 2, n) for task in range(6) for n in range(20)]
    found = compare_arms({"once": Arm(played([0, 1] * 3)), "many": Arm(many)})
    assert found.results[0].interval == found.results[1].interval


def test_other_rewards_are_not_called_success():
    found = versus([10, 20, 30], [10, 20, 12.5])
    assert found.measure == "mean reward"
    assert "new is 5.833 below old" in as_text(found)
    assert "%" not in as_text(found).replace("95%", "")


def test_only_shared_and_equal_tasks_are_paired():
    other = [rollout(pg.Task("Do 0.", answer="x", id="0"), 0), *played([0, 1, 1, 0, 0])[1:]]
    found = compare_arms({"a": Arm(played([1, 1, 1])), "b": Arm(other)})
    assert [(r.mean, r.tasks, r.tasks_left_out) for r in found.results] == [(1, 2, 1), (1, 2, 3)]
    assert "Not paired: 1 task with the same id" in as_text(found)
    with pytest.raises(pg.InputError, match=r"no task in common .* answer or data differ"):
        compare_arms({"a": Arm(played([1])), "b": Arm(other)})


def test_logs_may_cover_only_some_tasks(tmp_path):
    logs = [conversation(0), conversation(1, reward=0), conversation(2, reward=None)]
    logs.append(replace(conversation(9), task=replace(conversation(9).task, id="order-3")))
    tasks = [pg.Task(f"Refund order {n} .", "ok", f"order-{n}") for n in range(6)]
    live = saved(tmp_path / "small", [rollout(task, 1) for task in tasks])
    found = compare([write_logs(tmp_path / "logs", logs), live])
    old, new = found.results
    assert (old.mean, old.tasks, old.unscored, old.failed, old.tasks_left_out) == (0.5, 2, 1, 0, 1)
    assert (old.cost_per_success, new.tasks, found.differences[0].tasks) == (12, 6, 2)
    assert "logs has a score on 2 of the 6 tasks" in as_text(found)


def test_cost_comes_from_prices_and_tokens_or_is_unknown():
    unmetered = played([1, 1])
    unmetered[0].turns[0] = replace(unmetered[0].turns[0], usage=None)
    arms = {
        "priced": Arm(played([1, 0]), Prices(2, 10)),
        "unpriced": Arm(played([1, 1])),
        "unmetered": Arm(unmetered, Prices(2, 10)),
        "hopeless": Arm(played([0, 0]), Prices(1, 0)),
    }
    found = compare_arms(arms)
    costs = [(r.cost, r.cost_per_success) for r in found.results]
    assert costs == [(0.006, 0.006), (None, None), (None, None), (0.002, None)]
    assert found.notes == ["unmetered has no cost: not every model call has a token count."]


def test_the_worst_regressions_show_both_sides():
    old = played([1, 1, 0.5, 0], reply=calling("refund", {"order": 1}))
    new = [*played([0.9, 0, 0.5, 1], reply="No."), rollout(1, 1, sample=1, reply="Yes.")]
    found = compare_arms({"old": Arm(old), "new": Arm(new)})
    assert [each.task_id for each in found.regressions] == ["1", "0"]
    worst = found.regressions[0]
    assert worst.baseline.steps == [("tool call", 'refund({"order": 1})')]
    assert (worst.candidate.reward, worst.candidate.steps) == (0.5, [("assistant", "No.")])
    assert [(row.tool, row.tasks, row.means["new"]) for row in found.by_tool] == [
        ("refund", 3, pytest.approx(1.9 / 3)),
        ("(no tool)", 1, 1),
    ]


def test_a_training_run_stands_for_its_last_held_out_evaluation(tmp_path):
    steps = played([0, 0], step=0) + played([0.3, 0.3], step=5, phase="train")
    trained = saved(tmp_path / "a/run", steps + played([1, 0], step=5), "train", reward_digest="x")
    base = saved(tmp_path / "b/run", played([0, 1]), price_in=1, price_out=0, reward_digest="y")
    found = compare([base, trained])
    assert [(r.name, r.mean, r.scored, r.cost) for r in found.results] == [
        ("b/run", 0.5, 2, 0.002),
        ("a/run", 0.5, 2, None),
    ]
    assert "after step 5" in found.notes[0]
    assert "different rewards" in found.notes[-1]


@pytest.fixture(scope="module")
def turn_runs(tmp_path_factory):
    """On 4 held-out orders, each logged 3 times. One of them is too long for `small`."""
    folder = tmp_path_factory.mktemp("turns")
    logs = write_logs(folder / "logs", [conversation(o, n) for o in range(20) for n in range(3)])
    env = pg.load_environment(f"traces:{logs}")
    long = order_in(next(iter(env.eval_tasks)).messages)

    async def small(messages):
        if order_in(messages) == long:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        return as_logged(messages) if len(messages) == 2 else calling("refund", {})

    for name, script in {"large": as_logged, "small": small}.items():
        pg.evaluate(env, pg.ScriptedModel(script), out=folder / name)
    return folder


def test_turns_are_grouped_and_called_agreement(turn_runs):
    found = compare([turn_runs / "large", turn_runs / "small"])
    logged, large, small = found.results
    assert (found.baseline, found.tasks, found.groups) == ("large", 36, 4)
    assert (logged.name, logged.mean, logged.interval) == ("logged agent", 1, None)
    assert (logged.cost, large.cost) == (pytest.approx(72), None)
    assert large.interval == pytest.approx((0.3976, 1), abs=1e-4)  # of 4, and not of 36
    assert (small.mean, small.out_of_context, small.mean_in_context) == (
        0.25,
        9,
        pytest.approx(1 / 3),
    )
    assert (small.parts["tool_name"], small.parts["arguments"]) == (0.75, 0.375)
    by_tool = {row.tool: row.means["small"] for row in found.by_tool}
    assert by_tool == {"look_up": 0.75, "refund": 0, "(no tool)": 0}
    assert found.regressions[0].logged[0][1].startswith("refund(")
    for report in (as_text(found), as_html(found)):
        words = " ".join(report.lower().split())
        assert "success" not in words.replace("not task success", "")
        assert "without them, small has 33.3%" in words


def test_the_regressions_shown_do_not_depend_on_which_rollout_ended_first(turn_runs):
    def shown(seed):
        arms = {name: list(pg.read_rollouts(turn_runs / name)) for name in ("large", "small")}
        for rollouts in arms.values():
            Random(seed).shuffle(rollouts)
        found = compare_arms({name: Arm(rollouts) for name, rollouts in arms.items()})
        return tuple(each.task_id for each in found.regressions)

    assert len({shown(seed) for seed in range(5)}) == 1


def test_one_run_on_turns_is_compared_with_the_logged_agent(turn_runs):
    found = compare(turn_runs / "small", prices={"logged agent": (1e6, 0)})
    assert (found.baseline, found.verdict.decision) == ("logged agent", "do not switch")
    assert "100% by definition" in found.verdict.text
    assert found.differences[0].mean == found.results[1].conversations - 1 == -1
    assert found.results[0].cost == 12 * (90 + 190 + 290)
    with pytest.raises(pg.InputError, match="cannot be compared with whole tasks"):
        compare([turn_runs / "logs", turn_runs / "small"])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_text_stays_text():
    odd = '"></title></pre><img src=x> {{ 1 + 1 }} [red] \x1b[2J\u202e\ud800\nSwitch.'
    task = pg.Task(odd, id=odd)
    old = replace(rollout(task, 1, reply=calling(odd, odd)), score=pg.Score(1, {odd: 1}))
    arms = {odd: Arm([old]), "new": Arm([rollout(task, 0, reply=odd)])}
    found = compare_arms(arms, notes=[odd])
    page, text = Page(as_html(found).encode().decode()), as_text(found)
    assert "svg" in page.tags
    assert not page.tags & {"img", "script", "link"}
    assert not page.attributes & {"src", "href"}
    assert '"></title></pre><img src=x> {{ 1 + 1 }} [red] \\x1b[2J\\u202e\\ud800' in page.text
    assert all(line.isprintable() and not line.startswith("Switch.") for line in text.split("\n"))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "a", played([1, 1, 0]))
    saved(tmp_path / "b", played([1, 0, 0]))
    saved(tmp_path / "other", [rollout("x", 1)])
    write_logs(tmp_path / "logs", [conversation(1, reward=None)])
    app = typer.Typer()
    app.command()(compare_command)
    return lambda words: CliRunner().invoke(app, words.split())


def test_the_command_prints_json_and_writes_the_page(command, tmp_path):
    done = command("a b --name big --name small --baseline b --price a=1,2 --html to/r.html --json")
    same = compare(["a", "b"], names=["big", "small"], baseline="small", prices={"big": (1, 2)})
    assert json.loads(done.stdout) == json.loads(json.dumps(asdict(same)))
    assert "Can I switch from small to big?" in (tmp_path / "to/r.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a", "two or more"),
        ("a ./a", "given twice"),
        ("a nowhere", "not a run folder"),
        ("a other", "no task in common"),
        ("a logs", "no scored rollouts"),
        ("a b --name one", "a name of its own"),
        ("a b --baseline c", "no run named 'c'. Choose from: a, b."),
        ("a b --name large --name small --baseline lrage", "Did you mean large?"),
        ("a b --baseline a --candidate a", "both the baseline and the candidate"),
        ("a b --price c=1,2", "no run named 'c'"),
        ("a b --price a=1", "two numbers"),
        ("a b --price a=-1,nan", "0 or more"),
        ("a b --margin 5", "give 0.05"),
        ("a b --html other", "such as report.html"),
    ],
)
def test_bad_input_is_status_2(command, words, message):
    done = command(words)
    assert done.exit_code == 2
    assert message in done.stderr


def test_a_token_limit_and_an_unfinished_run_are_noted(tmp_path):
    with RunFolder(tmp_path / "new", "eval", {}, {}) as folder:
        folder.append(rollout(0, 0, status=Status.OUT_OF_TOKENS))
    notes = compare([saved(tmp_path / "old", played([1])), tmp_path / "new"]).notes
    assert notes == [
        "new is unfinished, and the tasks that it lacks may be the hard ones.",
        "Rollouts that were cut off at the token limit stay in the means: 1 of new.",
    ]
