"""`replay:RUN`: whole conversations, answered from made-up logs."""

import json
import pickle
from dataclasses import replace
from random import Random

import pytest
from logged_conversations import write_logs

import pentagym as pg
from pentagym.cli.summary import summary_text
from pentagym.core.errors import ModelFailure
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Turn
from pentagym.core.settings import Limits
from pentagym.models.protocols import Sampling
from pentagym.replay.conversations.environment import Replay, ReplayOptions
from pentagym.replay.conversations.playback import OFF_LOG
from pentagym.replay.conversations.tools import Kind, is_error
from pentagym.rollout.runner import Runner
from pentagym.runs.curation import Curated, Curation
from pentagym.runs.logs.conversations import logged_task
from pentagym.runs.logs.replays import ReplaySummary, bounds
from pentagym.system.threads import run_sync


def spec(name, description="", **properties):
    schemas = {k: v if isinstance(v, dict) else {"type": v} for k, v in properties.items()}
    required = [key for key, schema in schemas.items() if "default" not in schema]
    schema = {"type": "object", "properties": schemas, "required": required}
    return ToolSpec(name, description, schema)


TOOLS = (
    spec("get_order", order="integer", full={"type": "boolean", "default": False}),
    spec("get_balance", account="string"),
    spec("cancel_order", order="integer"),
    spec("set_address", order="integer", city="string"),
    spec("send_note", order="integer", message="string"),
    spec("think", thought="string"),
    spec("transfer_to_human", summary="string"),
)


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def get(order):
    return call("get_order", order=order)


def cancel(order):
    return call("cancel_order", order=order)


HAND_OVER = call("transfer_to_human", summary="The customer wants a person to look at it.")


def talk(id, opening, *events, reward=1, sample=0, tools=TOOLS, role="tool"):
    """Each event is a reply, or a reply and what answered it."""
    inputs, turns = (pg.Message("user", opening),), []
    task = logged_task(inputs, id)
    for at, event in enumerate(events):
        reply, answer = event if isinstance(event, tuple) else (event, None)
        message, response = pg.Message("assistant", reply), pg.Message("user", answer)
        if not isinstance(reply, str):
            made = pg.ToolCall(f"c{at}", reply["name"], json.dumps(reply["arguments"]))
            message = pg.Message("assistant", tool_calls=(made,))
            response = pg.Message(role, answer, tool_call_id=made.id if role == "tool" else None)
        turns.append(Turn(at - 1 if at else None, inputs, message, tools))
        inputs = () if answer is None else (response,)
    score = None if reward is None else pg.Score(reward)
    return pg.Rollout(task, sample, turns, inputs, score=score)


def cancelling(order, id=None, **more):
    events = (get(order), f"{order} pending"), (cancel(order), f"{order} cancelled"), "It is done."
    return talk(id or f"t{order}", f"Cancel {order}.", *events, **more)


class Logs:
    """A task is held out if its id starts with a side's name."""

    def __init__(self, path, *conversations, **options):
        def side_of(rollout):
            return next(
                (s for s in ("test", "validation") if rollout.task.id.startswith(s)), "train"
            )

        curated = Curated(write_logs(path / "logs", conversations), Curation(), side_of)
        self.replay = Replay(curated, ReplayOptions(**options))
        self.env = self.replay.environment("test")
        sides = ("train", "validation", "test")
        self.tasks = {task.id: task for side in sides for task in self.replay.tasks(side)}

    def play(self, id, *replies, phase="eval"):
        """The last reply is repeated for as long as the rollout lasts."""
        model = pg.ScriptedModel([*replies, *replies[-1:] * 20])
        runner = Runner(self.env.harness, self.env.reward, model, Sampling(), Limits())
        return run_sync(runner.run([pg.Rollout(self.tasks[id], phase=phase)]))[0]

    def results(self, id, *calls):
        return [m.content for m in self.play(id, *calls, "Bye.").messages if m.role == "tool"]


def judge_saying(decide):
    def script(messages):
        form = messages[-1].content.splitlines()[-1].partition(":")[0]
        return f"{form}: {'yes' if decide(messages[-1].content) else 'no'}"

    return pg.ScriptedModel(script)


def broken(messages):
    raise ModelFailure("The server is down.")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    thoughts = [
        talk(f"think{n}", "Hm.", (call("think", thought=f"I should wait {n} days now."), ""), "Ok.")
        for n in range(3)
    ]
    return Logs(
        tmp_path_factory.mktemp("shop"),
        *map(cancelling, (101, 102)),
        cancelling(701, "validation"),
        cancelling(901, "test"),
        talk("failed", "Cancel 103.", (get(103), "103 shipped"), "No.", reward=0),
        talk("after", "Cancel 104.", (cancel(104), "104 cancelled"), (get(104), "104 gone"), "Ok."),
        talk("balance", "My balance?", (call("get_balance", account="a1"), "40"), "You have 40."),
        talk("refuse", "Cancel 105.", (get(105), "105 delivered"), "It has been delivered."),
        talk("person", "Help with 106.", (get(106), "106 lost"), (HAND_OVER, "Transferred")),
        talk(
            "retry",
            "Cancel 107.",
            (cancel(107), "Error: try again"),
            (cancel(107), "107 cancelled"),
            "It is done.",
        ),
        talk(
            "note",
            "Tell the courier about 108.",
            (call("send_note", order=108, message="Please leave it with the neighbour."), "sent"),
            "I told them.",
        ),
        talk(
            "two",
            "Cancel 109 and 110.",
            (cancel(109), "109 cancelled"),
            (cancel(110), "110 cancelled"),
            "Both are cancelled.",
        ),
        talk(
            "dialogue",
            "I want to cancel.",
            ("Which order?", "It is 111."),
            (get(111), "111 pending, parcel PX42"),
            ("Cancel parcel PX42?", "Yes, cancel PX42."),
            (cancel(111), "111 cancelled"),
            ("It is cancelled.", "Thanks for cancelling it."),
            ("You are welcome.", "###STOP###"),
        ),
        *thoughts,
    )


MOVE = call("set_address", order=111, city="Oslo")


@pytest.fixture(scope="module")
def dialogue(tmp_path_factory):
    asked, found = ("Which order?", "It is 111."), (get(111), "111 pending, parcel PX42")
    agreed, done = ("Cancel parcel PX42?", "Yes, cancel PX42."), (cancel(111), "111 cancelled")
    return Logs(
        tmp_path_factory.mktemp("dialogue"),
        talk("t", "Cancel.", asked, found, agreed, done, "It is cancelled."),
        talk("t", "Cancel.", asked, (MOVE, "moved"), "Moved.", reward=0, sample=1),
    )


def test_each_logged_conversation_replays_with_its_own_results(shop):
    for id, task in shop.tasks.items():
        logged = shop.replay.index.task(id).lead
        rollout = shop.play(id, *logged.replies)
        assert bounds(rollout) == (1, 1), id
        results = [m.content for m in rollout.messages if m.role == "tool"]
        assert results == [step.result for step in logged.steps]
        assert shop.env.reference(task, task.messages) == logged.replies[0]


def test_the_plan_names_the_tools_and_what_is_left_out(shop):
    assert shop.replay.problem is None
    assert shop.replay.left_out == {"with no success": 1, "with no call to check, and no judge": 3}
    notes = "\n".join(shop.replay.notes())
    assert "Tools that change state: cancel_order, send_note, set_address." in notes
    assert "Tools that only read: get_balance, get_order, think." in notes
    assert "doing nothing scores 0.000, handing over at once 0.000; 25% of the tasks" in notes


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ('{ "full": false, "order": 101.0 }', "101 pending"),
        ('{"order": "101"}', "101 pending"),
        ('{"order": 1.01e2}', "101 pending"),
        ('{"order": 101, "full": true}', OFF_LOG),
        ('{"order": 101, "full": 0}', "Error: wrong arguments"),
        ('{"order": "0101"}', "Error: wrong arguments"),
        ('{"order": 101, "why": 1}', "Error: wrong arguments"),
        ("{}", "Error: wrong arguments"),
        ('{"order": 101', "Error: wrong arguments"),
    ],
)
def test_arguments_match_when_equivalent_and_no_more(shop, arguments, result):
    [found] = shop.results("t101", {"name": "get_order", "arguments": arguments})
    assert found.startswith(result)


def test_a_call_that_breaks_the_schema_is_an_error_and_no_miss(shop):
    rollout = shop.play("t101", call("nope"), call("cancel_order"), cancel(101), "Done.")
    assert (bounds(rollout), rollout.score.parts["misses"]) == ((1, 1), 0)


def test_reads_come_from_any_conversation_and_writes_only_from_the_task(shop):
    assert shop.results("t101", get(102), get(103)) == ["102 pending", "103 shipped"]
    assert shop.results("t101", cancel(102)) == [OFF_LOG]
    assert shop.results("t101", call("think", thought="Anything at all.")) == [""]


def test_no_read_is_stale(shop):
    assert shop.results("t101", cancel(101), get(101))[1] == OFF_LOG
    assert shop.results("t101", get(104)) == [OFF_LOG]  # logged only after a write
    assert shop.results("after", get(104)) == [OFF_LOG]
    assert shop.results("t101", cancel(101), get(102))[1] == "102 pending"
    assert shop.results("t101", cancel(101), call("get_balance", account="a1"))[1] == OFF_LOG
    assert shop.results("t101", cancel(101), cancel(101))[1] == OFF_LOG


def test_held_out_answers_never_reach_training(shop):
    assert shop.results("t101", get(901)) == shop.results("t101", get(701)) == [OFF_LOG]
    assert shop.results("validation", get(101), get(901)) == ["101 pending", OFF_LOG]
    assert shop.results("test", get(701)) == ["701 pending"]


def test_the_outcome_is_the_writes_that_took_effect(shop):
    assert shop.play("t101", cancel(101), "Done.").reward == 1
    assert shop.play("two", cancel(110), cancel(109), "Done.").reward == 1
    assert shop.play("two", cancel(110), "Done.").reward == 0
    assert shop.play("retry", cancel(107), "Done.").reward == 0
    assert shop.play("t101", cancel(101), "").reward == 0
    assert shop.play("t101", get(101)).status == "out_of_turns"


def test_the_free_text_of_a_write_may_differ_but_not_be_blank(shop):
    reworded = shop.play("note", call("send_note", order=108, message="Try next door."), "Sent.")
    assert (reworded.reward, reworded.score.parts["unverified"]) == (1, 1)
    assert shop.play("note", call("send_note", order=108, message=" "), "Sent.").reward == 0


@pytest.mark.parametrize("phase", ["eval", "train"])
def test_doing_nothing_and_handing_over_at_once_never_score(shop, phase):
    for id in shop.tasks:
        for lazy in ("It has been delivered.", ""):
            assert shop.play(id, lazy, phase=phase).reward == 0, (id, lazy)
        assert bounds(shop.play(id, HAND_OVER, phase=phase)) == (0, 0), id
    assert shop.play("refuse", get(105), "I cannot.", phase=phase).reward == 1
    assert shop.play("refuse", get(105), HAND_OVER, phase=phase).reward == 0
    assert shop.play("person", get(106), "Goodbye.", phase=phase).reward == 0


def test_only_evaluation_excuses_a_lookup_that_the_logs_show_to_be_optional(tmp_path):
    words = ("Which order?", "105."), "Delivered parcels cannot ever become cancelled."
    logs = Logs(
        tmp_path,
        talk("refuse", "Cancel.", words[0], (get(105), "105 delivered"), words[1]),
        talk("refuse", "Cancel.", *words, sample=1),
        *map(cancelling, (101, 102, 103)),
    )
    assert logs.play("refuse", "Which order?", words[1]).reward == 1
    assert logs.play("refuse", "Which order?", words[1], phase="train").reward == 0
    assert logs.play("refuse", words[1]).reward == 0
    assert logs.play("refuse", "Which order?", "Lovely weather today.").reward == 0


def test_a_miss_leaves_the_score_open_unless_it_was_lost_already(tmp_path):
    moved = call("set_address", order=101, city="Oslo")
    wrong = talk("t101", "Cancel 101.", (moved, "moved"), "Ok.", reward=0, sample=1)
    logs = Logs(tmp_path, cancelling(101), wrong)
    rollout = logs.play("t101", get(555), cancel(101), "Done.")
    assert (bounds(rollout), len(rollout.turns)) == ((0, 1), 1)
    assert "get_order" in rollout.score.reasons["off_log"]
    assert bounds(logs.play("t101", moved, get(555))) == (0, 0)
    assert logs.replay.agreement == {True: 1}
    assert [each.reward for each in logs.replay.logged("train")] == [1, 0]


def test_the_order_of_writes_to_one_thing_counts(tmp_path):
    oslo, rome = ((call("set_address", order=1, city=city), "ok") for city in ("Oslo", "Rome"))
    trials = talk("t", "Move.", oslo, rome, "Ok."), talk("t", "Move.", rome, oslo, "Ok.", sample=1)
    logs = Logs(tmp_path, trials[0], replace(trials[1], score=pg.Score(0)))
    assert bounds(logs.play("t", rome[0], oslo[0], "Ok.")) == (0, 0)
    assert logs.play("t", oslo[0], rome[0], "Ok.").reward == 1


def test_a_simulated_answer_is_marked_and_never_pays(tmp_path):
    prompts = []
    simulator = pg.ScriptedModel(lambda messages: prompts.append(messages[0].content) or "555 new")
    logs = Logs(tmp_path, cancelling(101), cancelling(901, "test"), simulator=simulator)
    replies = get(555), cancel(101), "Done."
    rollout = logs.play("t101", *replies)
    assert (bounds(rollout), rollout.score.parts["estimate"]) == ((0, 1), 1)
    assert rollout.messages[2].content == "555 new"
    assert "555" in rollout.score.reasons["simulated"]
    assert "101 pending" in prompts[0]
    assert "901" not in prompts[0]
    trained = logs.play("t101", *replies, phase="train")
    assert trained.reward == logs.play("t101", "No.", phase="train").reward == 0
    assert len(prompts) == 1


@pytest.mark.parametrize("role", ["judge", "simulator", "user"])
def test_a_side_model_that_fails_is_an_outage(tmp_path, role):
    logs = Logs(tmp_path, cancelling(101), **{role: pg.ScriptedModel(broken)})
    rollout = logs.play("t101", *[get(555)] * (role == "simulator"), cancel(101), "Done.")
    assert (rollout.reward, rollout.crashed, rollout.status.failed) == (None, False, True)


def test_a_judge_decides_what_was_told_and_is_probed(tmp_path):
    judge = judge_saying(lambda text: "piano" not in text and "on its way" not in text)
    logs = Logs(tmp_path, cancelling(101), judge=judge)
    logs.replay.check_judge()
    told = logs.play("t101", cancel(101), "Cancelled.")
    assert (told.reward, told.score.parts["unverified"]) == (1, 0)
    assert logs.play("t101", cancel(101), "It is on its way.").reward == 0
    assert logs.play("t101", "Cancelled.").reward == 0
    lenient = Replay(logs.replay.curated, ReplayOptions(judge=judge_saying(bool)))
    with pytest.raises(pg.RunError, match="accepted a false account"):
        lenient.check_judge()


def test_the_logged_user_leaves_rather_than_say_a_line_that_does_not_fit(shop):
    def heard(*replies):
        rollout = shop.play("dialogue", *replies)
        return [m.content for m in rollout.messages if m.role == "user"][1:], bounds(rollout)

    assert heard("Which one?", "Are you sure?") == (["It is 111."], (0, 1))
    assert heard("Which one?", get(111), "Sure?", "It is cancelled.") == (
        ["It is 111.", "Yes, cancel PX42."],
        (0, 1),
    )


@pytest.mark.parametrize(
    "replies",
    [
        ("Your name?", "Which order?", "Which order?"),
        ("Your name?", "Tell me the order number"),
        ("Your name?", get(111), "I found it, and await your word."),
        (get(111), "Your name?", "Shall I move it too?", MOVE, "Moved."),
        (get(111), "Your name?", *[get(111)] * 20),
    ],
)
def test_an_extra_question_never_settles_a_failure(dialogue, replies):
    rollout = dialogue.play("t", *replies)
    assert (bounds(rollout), rollout.score.parts["misses"]) == ((0, 1), 0)
    assert "user" in rollout.score.reasons["off_log"]


def test_a_failure_is_settled_while_the_user_has_heard_only_the_logged_words(dialogue):
    assert bounds(dialogue.play("t", MOVE, "Which one?")) == (0, 0)
    assert bounds(dialogue.play("t", "Which order?", MOVE, "Moved.")) == (0, 0)
    assert bounds(dialogue.play("t", "Which order?", HAND_OVER)) == (0, 0)


def test_where_no_user_ever_answers_a_reply_settles_the_task(tmp_path):
    assert bounds(Logs(tmp_path, cancelling(101)).play("t101", "Which order?")) == (0, 0)


def test_a_question_that_no_line_answers_leaves_the_score_open_where_nothing_is_to_change(shop):
    assert bounds(shop.play("refuse", "May I have your name first?")) == (0, 1)


def test_a_model_plays_the_user_from_the_logged_lines_alone(tmp_path):
    briefings = []

    def user(messages):
        briefings.append(messages[0].content)
        return "Number 111." if "?" in messages[-1].content else "[END]"

    events = ("Which order, pray?", "It is 111."), (cancel(111), "111 cancelled"), "It is done."
    logs = Logs(tmp_path, talk("t", "I want to cancel.", *events), user=pg.ScriptedModel(user))
    rollout = logs.play("t", "Which?", "Pardon?", cancel(111), "Done.")
    assert (rollout.reward, rollout.messages[4].content) == (1, "Number 111.")
    assert "It is 111." in briefings[0]
    assert "pray" not in briefings[0]


def test_an_agent_may_speak_through_a_tool_and_get_results_as_user_messages(tmp_path):
    tools = spec("respond_to_user", message="string"), spec("ReserveTable", time="string")

    def say(text):
        return call("respond_to_user", message=text)

    reserve = call("ReserveTable", time="19:00")
    events = (say("At what time?"), "At seven."), (reserve, '[{"ok": 1}]'), (say("Done."), "Thanks")
    logs = Logs(tmp_path, talk("t", "A table.", *events, say("Bye."), tools=tools, role="user"))
    rollout = logs.play("t", say("When?"), reserve, say("It is booked."))
    assert rollout.reward == 1
    answers = [(m.role, m.content) for m in rollout.messages if m.role != "assistant"]
    assert answers[1:] == [("user", "At seven."), ("user", '[{"ok": 1}]'), ("user", "Thanks")]


def test_answers_that_differ_between_conversations_are_not_shared(tmp_path):
    def asking(id, account, answer):
        return talk(id, f"Hi {id}.", (call("get_balance", account=account), answer), "Here.")

    others = asking("a", "mine", "1"), asking("b", "mine", "2"), asking("c", "savings", "3")
    logs = Logs(tmp_path, cancelling(101), *others)
    assert logs.results("t101", call("get_balance", account="savings")) == [OFF_LOG]
    assert logs.results("b", call("get_balance", account="mine")) == ["2"]


def test_where_tasks_have_their_own_data_a_tool_must_show_that_it_is_shared(tmp_path):
    def asking(id, *reads):
        return talk(id, f"Hi {id}.", *reads, "Here.")

    mine, tools = call("get_balance", account="mine"), (*TOOLS, spec("cat", file="string"))
    orders, notes = [(get(n), f"{n} pending") for n in (1, 2, 3)], call("cat", file="notes")
    others = asking("a", (mine, "1"), *orders), asking("b", (mine, "2"), *orders, (get(4), "lost"))
    private = talk("c", "My notes?", (notes, "Ann's notes"), "Here.", tools=tools)
    logs = Logs(tmp_path, cancelling(101, tools=tools), private, *others)
    assert logs.results("t101", get(4), notes) == ["lost", OFF_LOG]


def test_a_write_that_shows_only_in_the_later_answer_counts_as_changing_it(tmp_path):
    tools = spec("search_notes", text="string"), spec("add_note", title="string")

    def adding(id, text, *answers):
        found = [(call("search_notes", text=text), answer) for answer in answers]
        add = call("add_note", title=f"Plan-{id}"), "ok"
        return talk(id, f"Add {id}.", found[0], add, *found[1:], "Ok.", tools=tools)

    same = [adding(f"t{n}", f"query{n}", "none", "none") for n in range(3)]
    logs = Logs(
        tmp_path, *same, adding("seen", "soon", "none", "Plan-seen"), adding("t", "late", "none")
    )
    calls = call("add_note", title="Plan-t"), call("search_notes", text="late")
    assert logs.results("t", *calls) == ["ok", OFF_LOG]


@pytest.mark.parametrize(
    ("path", "result"),
    [(".", OFF_LOG), ("src", OFF_LOG), ("SRC/", OFF_LOG), ("/repo", OFF_LOG), ("docs", "b.py")],
)
def test_a_write_to_a_file_outdates_the_listing_of_its_folder(tmp_path, path, result):
    tools = spec("ls", path="string"), spec("create_file", path="string")
    ls, create = call("ls", path=path), call("create_file", path="src/a.py")
    logs = Logs(tmp_path, talk("t", "Go.", (ls, "b.py"), (create, "ok"), "Ok.", tools=tools))
    assert logs.results("t", create, ls) == ["ok", result]


@pytest.mark.parametrize("phase", ["eval", "train"])
def test_a_hand_over_must_go_where_a_success_did(tmp_path, phase):
    tools = (
        spec("escalate", ticket="integer", team="string", why="string"),
        spec("transfer_to_sales_agent"),
    )
    right = {"ticket": 7, "team": "billing", "why": "Charged Twice"}
    logged = talk("t", "Ticket 7.", (call("escalate", **right), "Sent"), tools=tools)
    logs = Logs(tmp_path, logged)

    def reward(**changed):
        return logs.play("t", call("escalate", **right | changed), phase=phase).reward

    assert [reward(), reward(why="Paid Again"), reward(team="legal"), reward(ticket=8)] == [
        1,
        1,
        0,
        0,
    ]
    assert logs.play("t", call("transfer_to_sales_agent"), phase=phase).reward == 0


def test_fewer_lookups_than_the_one_success_made_leave_the_score_open(tmp_path):
    events = (get(105), "105 delivered"), (get(106), "106 pending"), "It has been delivered."
    logged = talk("t", "Cancel 105.", *events), cancelling(101)
    replies = get(105), "It came already."
    assert bounds(Logs(tmp_path / "alone", *logged).play("t", *replies)) == (0, 1)
    for verdict in (0, 1):
        logs = Logs(tmp_path / str(verdict), *logged, judge=judge_saying(lambda _, v=verdict: v))
        assert bounds(logs.play("t", *replies)) == (verdict, verdict)
        assert bounds(logs.play("t", *replies, phase="train")) == (0, 0)
        assert bounds(logs.play("t", replies[1])) == (0, 0)


def test_a_noun_in_a_tools_name_is_not_taken_for_its_verb(tmp_path):
    writes = (
        *map(
            spec, ["shopping_list_add", "join_waiting_list", "mcp__todo-list__complete_or_delete"]
        ),
        *map(spec, ["mcp__web-search__save_page", "search_index_delete"]),
        spec("issue_check", "Pays the customer by check."),
        spec("update_status", "Returns the new status."),
    )
    reads = (
        *map(spec, ["mcp__post-office__get_rate", "get_return_policy", "displayCarStatus", "pwd"]),
        spec("refund_status", "Get the status of a refund."),
        spec("web_search", "Run a search."),
    )
    rules = Logs(tmp_path, cancelling(1, tools=(*TOOLS, *writes, *reads))).replay.index.rules
    assert [tool.name for tool in writes if rules[tool.name].kind is not Kind.WRITE] == []
    assert [tool.name for tool in reads if rules[tool.name].kind is not Kind.READ] == []


def test_conversations_without_ids_that_open_alike_keep_their_own_outcomes(tmp_path):
    def last_order(order, sample):
        events = (call("get_balance", account="me"), f"order {order}"), (cancel(order), "ok"), "Ok."
        return talk(None, "Cancel my last order.", *events, sample=sample, reward=None)

    logs = Logs(tmp_path, last_order(101, 0), last_order(102, 1))
    rewards = [logs.play(id, cancel(101), "Done.").reward for id in logs.tasks]
    assert rewards == [1, 0]


def test_unscored_conversations_set_outcomes_only_where_few_are_scored(tmp_path):
    few = Logs(tmp_path / "few", cancelling(100), cancelling(999, reward=None))
    assert "t999" in few.tasks
    assert "For 1 tasks the logs give no score" in " ".join(few.replay.notes())
    many = Logs(tmp_path, *map(cancelling, range(100, 150)), cancelling(999, reward=None))
    assert many.replay.left_out == {"not scored": 1}
    assert many.results("t100", get(999)) == ["999 pending"]


def test_tools_are_classed_by_name_description_and_behaviour_and_can_be_corrected(tmp_path):
    names = ["get_or_create_cart", "check_in", "transfer_money", "frob", "escalate", "FindShops"]
    tools = (
        *map(spec, names),
        spec("stock", "Gets the stock."),
        spec("fetch_job"),
        spec("list_jobs"),
    )
    events = (call("list_jobs"), "2"), (call("fetch_job"), "job"), (call("list_jobs"), "1"), "Ok."
    logs = Logs(tmp_path, *(talk(f"t{n}", f"Go {n}.", *events, tools=tools) for n in range(2)))
    kinds = {name: rule.kind for name, rule in logs.replay.index.rules.items()}
    assert {n for n in kinds if kinds[n] is Kind.READ} == {"FindShops", "stock", "list_jobs"}
    assert [name for name in kinds if kinds[name] is Kind.HAND_OVER] == ["escalate"]
    corrected = Replay(logs.replay.curated, ReplayOptions(reads=["frob"], writes=["escalate"]))
    assert "escalate (as given)" in corrected.notes()[1]
    assert corrected.index.rules["frob"].kind is Kind.READ
    with pytest.raises(pg.InputError, match="frob"):
        Replay(logs.replay.curated, ReplayOptions(reads=["frobb"]))


def test_a_transfer_between_agents_and_a_side_call_leave_the_task_whole(tmp_path):
    events = (call("transfer_to_billing_agent"), "ok"), (cancel(1), "cancelled"), "Done."
    logged = talk("t", "Cancel 1.", *events, tools=(*TOOLS, spec("transfer_to_billing_agent")))
    logged.turns.append(Turn(None, (pg.Message("user", "A title?"),), pg.Message("assistant", "A")))
    assert Logs(tmp_path, logged).play("t", events[0][0], cancel(1), "Done.").reward == 1


def test_errors_are_told_from_results():
    errors = ["Error: no", "ValueError: x", '{"error": "no"}', '{"success": false}', "Failed to"]
    results = ["cancelled", '{"error": null}', '{"status": "cancelled"}', "[]", "Errol Street"]
    errors += ["Order #12 not found.", "Invalid card", "Insufficient funds", '{"status": "failed"}']
    results += ["Invalidated", "Cancelled. A coupon was not found.", "Title: Not Found Yet"]
    assert all(map(is_error, errors))
    assert not any(map(is_error, results))


def test_logs_that_do_not_support_it_say_why(tmp_path):
    chat = Logs(tmp_path / "chat", talk("t", "Hello.", "Hi.", tools=()))
    assert chat.replay.problem == "the logs hold no tool calls"
    with pytest.raises(pg.InputError, match=r"no tool calls\. Try traces:"):
        pg.load_environment(f"replay:{tmp_path / 'chat' / 'logs'}")
    calls = Logs(tmp_path / "calls", talk("t", "Cancel 1.", cancel(1)))
    assert calls.replay.problem == "the logs hold no tool results"
    reads = Logs(tmp_path, talk("t", "Order 1?", (get(1), "here"), "Here.", tools=TOOLS[:1]))
    assert "needs a judge" in reads.replay.problem


def test_a_worker_gets_the_index_and_a_stored_rollout_can_be_scored_again(shop, tmp_path):
    env = pg.Environment([shop.tasks["t101"]], harness=None, reward=shop.env.reward)
    env.harness, env.reward = pickle.loads(pickle.dumps((shop.env.harness, shop.env.reward)))
    model = pg.ScriptedModel([get(102), cancel(101), get(101)])
    [stored] = pg.read_rollouts(pg.evaluate(env, model, out=tmp_path / "run").out)
    assert bounds(stored) == (0, 1)
    assert run_sync(shop.env.reward(stored)) == stored.score


def test_on_the_support_desk_the_score_is_true_success(tmp_path):
    desk = pg.load_environment("support-desk")
    pg.evaluate(
        desk,
        pg.ScriptedModel(lambda messages: desk.reference(None, messages)),
        split="train",
        limit=40,
        out=tmp_path / "logs",
    )
    env = pg.load_environment(f"replay:{tmp_path / 'logs'}")
    assert pg.check(env, probes=6).passed

    def careless(messages):
        reply, random = desk.reference(None, messages), Random(messages[1].content)
        if len(messages) == 4 and random.random() < 0.5:
            return reply | {"name": "refund"}
        return reply

    model, ids = pg.ScriptedModel(careless), {task.id for task in env.eval_tasks}
    replayed = pg.evaluate(env, model, out=tmp_path / "replayed")
    true = pg.evaluate(
        desk, model, tasks=[t for t in desk.tasks if t.id in ids], out=tmp_path / "t"
    )
    summary = ReplaySummary.of(replayed.parts)
    assert 0 < summary.lower == replayed.mean_reward == true.mean_reward < summary.upper
    assert f"{summary.miss_rate:.1%} of calls" in summary_text(replayed)
    assert pg.evaluate(f"replay:{tmp_path / 'logs'}", model, out=replayed.out).rollouts == len(ids)
