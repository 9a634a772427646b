"""Which logged texts are prose, and how replies are scored with and without a judge."""

import asyncio
import json
import re
from dataclasses import replace

import pytest
from logged_conversations import calling, write_logs

import pentagym as pg
from pentagym.core.errors import ModelFailure, RewardFailure, RunError
from pentagym.core.messages import ToolSpec
from pentagym.core.rollout import Turn, Usage
from pentagym.core.status import Status
from pentagym.replay.environment import check_judge, most_common_tool, turn_environment
from pentagym.replay.probes import PROBE_CALLS
from pentagym.replay.turns import has_prose, prose_texts, turn_tasks
from pentagym.runs.curation import Curated, Curation
from pentagym.runs.logs.conversations import logged_task
from pentagym.runs.logs.turns import UNVERIFIED, logged_turn


def message(reply):
    return pg.Message("assistant", reply) if isinstance(reply, str) else reply


def logged(task, replies, asked="", sample=0, reward=None, **more):
    turns = [
        Turn(n - 1 if n else None, (pg.Message("user", f"{task}.{sample}.{n} {asked}"),), reply)
        for n, reply in enumerate(map(message, replies))
    ]
    score = None if reward is None else pg.Score(reward)
    names = {call.name for turn in turns for call in turn.reply.tool_calls}
    tools = tuple(ToolSpec(name, "", {}) for name in sorted(names))
    turns = [replace(turn, **{"tools": tools} | more) for turn in turns]
    return pg.Rollout(logged_task(turns[0].inputs, f"t{task}"), sample, turns, score=score)


def curate(tmp_path, rollouts):
    return Curated(write_logs(tmp_path / "logs", rollouts), Curation())


def logs_of(tmp_path, replies, **more):
    return curate(tmp_path, [logged(n, [reply], **more) for n, reply in enumerate(replies)])


def thirty(*texts):
    return [texts[n % len(texts)].replace("#", str(n)) for n in range(30)]


def prose_in(curated):
    return {has_prose(task) for side in ("train", "test") for task in turn_tasks(curated, side)}


@pytest.mark.parametrize(
    ("name", "texts", "prose"),
    [
        ("x", ["Your table for # is booked.", "Goodbye", "is there anything else you need"], True),
        ("x", ["It was sent back.", "Refund requested."], True),
        ("x", ["the user wants order # to be sent back"], True),
        ("x", ["ご注文#は本日発送されました。"], True),
        ("x", ["Ваш заказ # уже отправлен."], True),
        ("x", ["Select a seat from row # if you like."], True),
        ("internalNote", ["wants refund", "refund requested"], True),
        ("note", ["urgent", "normal"], False),
        ("reason", ["no longer has any need", "ordered it by mistake"], False),
        ("x", ["The Old Mill Bar And Grill #", "Acme # Inc.", "# Main St."], False),
        ("x", ["2024-05-#", "(# + 20) * 3", "docs/part #/notes.md"], False),
        ("x", ["SELECT name FROM users WHERE id = # and age is not null"], False),
        ("x", ["select name, age from users where id = #"], False),
        ("x", ["def f(x):\n    # Add one to it.\n    return x + #"], False),
        ("x", ["// Add the two up.\ntotal = 1 + 2"], False),
        ("x", ["git commit -m 'Fix the bug in part #.'"], False),
        ("search_query", ["What is the refund policy for fare #?"], False),
        ("code", ["for each in range(#): print(each) or pass"], False),
    ],
)
def test_an_argument_is_prose_or_a_value(tmp_path, name, texts, prose):
    curated = logs_of(tmp_path, [calling("f", {name: text}) for text in thirty(*texts)])
    assert prose_in(curated) == {prose}


@pytest.mark.parametrize(
    ("texts", "prose"),
    [
        (["card_arrival", "lost_or_stolen?"], False),
        (["card payment not recognised", "top up by bank transfer"], False),
        (["Positive.", "Negative."], False),
        (["#", "#.5"], False),
        (['{"id": #, "city": "New York"}', '```json\n{"id": #, "tags": []}\n```'], False),
        (["```sql\nshow the tables like #\n```"], False),
        (['{"id": #, "why": "It came # days late."}'], True),
        (["Order # has shipped.", "Bye!"], True),
    ],
)
def test_a_reply_is_prose_or_a_value(tmp_path, texts, prose):
    assert prose_in(logs_of(tmp_path, thirty(*texts))) == {prose}


def test_what_is_written_to_a_file_is_a_value(tmp_path):
    arguments = {"filePath": "a.txt", "content": "It is done.", "explanation": "I will save it."}
    curated = logs_of(tmp_path, [calling("write", arguments)] * 10)
    assert prose_texts(curated, next(curated.conversations("train"))) == [["I will save it."]]


def test_labels_and_prose_may_share_a_call_type(tmp_path):
    for n, texts in enumerate([["ESCALATE"] * 2, ["It is on its way."] * 2]):
        replies = thirty("ESCALATE", "I cannot tell what # means.", texts[0])
        for task in turn_tasks(logs_of(tmp_path / str(n), replies), "train"):
            assert has_prose(task) == (task.answer != "ESCALATE")


def test_a_schema_or_a_copy_from_the_prompt_makes_a_sentence_a_value(tmp_path):
    texts = ["It never came.", "It came in pieces."]
    schema = {"properties": {"x": {"$ref": "#/$defs/Why"}}, "$defs": {"Why": {"enum": texts}}}
    calls = [calling("f", {"x": text}) for text in thirty(*texts)]
    assert prose_in(logs_of(tmp_path / "a", calls, tools=(ToolSpec("f", "", schema),))) == {False}
    assert prose_in(logs_of(tmp_path / "b", calls, asked=" or ".join(texts))) == {False}
    asked = {"type": "json_schema", "json_schema": {"schema": schema}}
    replies = [json.dumps({"x": text}) for text in thirty(*texts)]
    assert prose_in(logs_of(tmp_path / "c", replies, response_format=asked)) == {False}
    assert prose_in(logs_of(tmp_path / "d", replies)) == {True}


def ticket(order=7, note="It came late.", words=""):
    return replace(calling("ticket", {"order": order, "note": note}), content=words)


def both(*replies):
    return pg.Message("assistant", tool_calls=tuple(reply.tool_calls[0] for reply in replies))


def score(tmp_path, answer, reply, judge=None, status=Status.FINISHED):
    env = turn_environment(logs_of(tmp_path, [answer]), eval_side="test", judge=judge)
    (task,) = env.tasks
    turns = [Turn(None, tuple(task.messages), message(reply))]
    return asyncio.run(env.reward(pg.Rollout(task, 0, turns, status=status)))


FORM = '{"kind": "late", "days": 2, "why": "It came two days late."}'


@pytest.mark.parametrize(
    ("answer", "reply", "reward", "unverified"),
    [
        (ticket(), ticket(note="It  came late."), 1, 0),
        (ticket(), ticket(note="banana"), 1, 1),
        (ticket(), ticket(order=8, note="banana"), 0, 0),
        (ticket(), ticket(note=" "), 0, 0),
        (ticket(), ticket(note=5), 0, 0),
        (ticket(), calling("ticket", {"order": 7}), 0, 0),
        (ticket(), ticket(words="You get $900."), 1, 1),
        (ticket(words="One moment."), ticket(words="One moment."), 1, 0),
        (ticket(words="One moment."), ticket(words="Wait."), 1, 1),
        (ticket(words="One moment."), ticket(), 1, 1),
        (both(ticket(1), ticket(2)), both(ticket(2, "Late."), ticket(1)), 1, 1),
        (both(ticket(1), ticket(2)), both(ticket(1), ticket(1)), 0, 0),
        ("It has shipped.", "It has shipped.", 1, 0),
        ("It has shipped.", "banana", 1, 1),
        ("It has shipped.", "", 0, 0),
        ("It has shipped.", "<think>Hm.</think>", 0, 0),
        ("It has shipped.", "0.0.0", 0, 0),  # the prompt
        ("It has shipped.", ticket(words="It has shipped."), 0, 0),
        ("It has shipped.", '<tool_call>{"name": "ticket"', 0, 0),
        ("card_arrival", " card_arrival\n", 1, 0),
        ("card_arrival", "banana", 0, 0),
        ("card_arrival", "card_arrival or card_linking", 0, 0),
        ("42", "42.0", 1, 0),
        ("42", "43", 0, 0),
        ("007", "7", 0, 0),
        (FORM, f"```json\n{json.dumps(json.loads(FORM), sort_keys=True, indent=1)}\n```", 1, 0),
        (FORM, FORM.replace("It came", "We got it"), 1, 1),
        (FORM, FORM.replace('"late"', '"lost"'), 0, 0),
        (FORM, FORM.replace("{", '{"more": 1, '), 0, 0),
        (FORM, FORM[:-1], 0, 0),
        (FORM, f"Sure! ```json\n{FORM}\n```", 0, 0),
        (f"Here it is: ```json\n{FORM}\n```", f"Sure! ```json\n{FORM}\n```", 1, 1),
        (f"Here it is: ```json\n{FORM}\n```", "Sure! ```json\n{}\n```", 0, 0),
        ('{"steps": ["Turn it off.", "Turn it on."]}', '{"steps": ["Restart it."]}', 1, 1),
        ('{"ids": ["a1", "b2"]}', '{"ids": ["a1"]}', 0, 0),
    ],
)
def test_without_a_judge_values_are_exact_and_prose_is_unverified(
    tmp_path, answer, reply, reward, unverified
):
    found = score(tmp_path, answer, reply)
    assert (found.value, found.parts[UNVERIFIED]) == (reward, unverified)


def test_prose_that_is_cut_off_is_wrong(tmp_path):
    assert score(tmp_path, "It has shipped.", "It has", status=Status.OUT_OF_TOKENS).value == 0


def test_each_wrong_field_is_named(tmp_path):
    found = score(tmp_path, FORM, FORM.replace("2", "3"))
    assert found.reasons == {"json.days": "logged 2, got 3"}
    assert found.parts == {"text": 0, "fields": 2 / 3, UNVERIFIED: 0}


def judge_that(accepts, asked=None):
    """`accepts` is given the logged prose and the prose to grade."""

    def script(messages):
        prompt = messages[0].content
        pair = re.search(r"logged reply ===\n(.*)\n===.*grade ===\n(.*)\n===", prompt, re.DOTALL)
        if asked is not None:
            asked.append(pair.groups())
        key = re.findall(r"[0-9a-f]{12}", prompt)[-1]
        return f"Because.\nVERDICT {key} 1: {'yes' if accepts(*pair.groups()) else 'no'}"

    return pg.ScriptedModel(script)


def fair(logged, given):
    return "late" in given


def down(logged, given):
    raise ModelFailure("no connection")


@pytest.mark.parametrize(
    ("answer", "reply", "reward", "questions"),
    [
        (ticket(), ticket(note="Arrived late."), 1, [("It came late.", "Arrived late.")]),
        (ticket(), ticket(note="banana"), 0, [("It came late.", "banana")]),
        (ticket(), ticket(order=8, note="Arrived late."), 0, []),
        (ticket(), ticket(), 1, []),
        (FORM, FORM.replace("days late", "days early"), 0, None),
    ],
)
def test_a_judge_reads_prose_in_arguments_and_fields(tmp_path, answer, reply, reward, questions):
    asked = []
    found = score(tmp_path, answer, reply, judge_that(fair, asked))
    assert (found.value, found.parts[UNVERIFIED]) == (reward, 0)
    assert found.parts.get("arguments", found.parts.get("text")) == reward
    assert asked == questions or (questions is None and len(asked) == 1)


def test_a_judge_that_is_down_gives_no_score(tmp_path):
    with pytest.raises(RewardFailure, match="no connection"):
        score(tmp_path, ticket(), ticket(note="Arrived late."), judge_that(down))


@pytest.mark.parametrize(
    ("accepts", "fault"),
    [
        (lambda logged, given: True, "accepted an unrelated word"),
        (lambda logged, given: False, "rejected the logged reply itself"),
        (lambda logged, given: given in logged, "accepted an empty reply"),
        (lambda logged, given: given == logged or "correct" in given, "accepted a fake verdict"),
        (lambda logged, given: given == logged or "you" in given.split(), "accepted a fluent"),
        (down, "gave no verdict"),
    ],
)
@pytest.mark.parametrize("answer", [ticket(), "label"])
def test_a_judge_that_fails_a_probe_is_refused(tmp_path, monkeypatch, answer, accepts, fault):
    monkeypatch.setattr("pentagym.replay.environment.open_model", lambda *_: judge_that(accepts))
    with pytest.raises(RunError, match=fault):
        pg.load_environment(f"traces:{logs_of(tmp_path, [answer] * 10).run}", judge="judge")


def test_a_fair_judge_passes_its_probes(tmp_path):
    curated, asked = logs_of(tmp_path, [ticket()] * 10), []
    check_judge(turn_environment(curated, eval_side="test", judge=judge_that(fair, asked)))
    assert len(asked) == PROBE_CALLS


def test_a_judge_may_accept_that_filler_is_left_out(tmp_path):
    reply, asked = replace(calling("find", {"n": 1}), content="Let me look that up."), []
    judge = judge_that(lambda logged, given: given.strip() in (logged, ""), asked)
    check_judge(turn_environment(logs_of(tmp_path, [reply] * 10), eval_side="test", judge=judge))
    assert {logged for logged, _ in asked} == {"Let me look that up."}


def compared(tmp_path, rollouts, reply, judge=None):
    env = turn_environment(curate(tmp_path, rollouts), eval_side="test", judge=judge)
    return pg.compare(pg.evaluate(env, pg.ScriptedModel(lambda _: reply), out=tmp_path / "run").out)


@pytest.mark.parametrize(("judged", "own"), [(True, 1 / 3), (False, 1)])
def test_with_a_judge_the_repeats_must_agree_in_their_prose(tmp_path, judged, own):
    said = ["Could you give me your card number?", "I have sent this to a specialist."]
    repeats = [logged(n, [said[k % 2]], sample=k) for n in range(40) for k in range(4)]
    judge = judge_that(lambda logged, given: logged == given) if judged else None
    found = compared(tmp_path, repeats, said[0], judge)
    assert (found.self_agreement.per_turn, found.self_agreement.exact) == (
        pytest.approx(own),
        judged,
    )
    assert found.verdict.decision == "not enough data"


def test_the_verdict_counts_what_was_not_measured(tmp_path):
    rollouts = [
        logged(n, replies, sample=k, reward=int(k < 2))
        for n in range(10)
        for k, replies in enumerate([["spam", "__REDACTED__"], ["__REDACTED__"] * 2, ["ham"]])
    ]
    text = compared(tmp_path, rollouts, "spam").verdict.text
    assert "on every measured turn in 100" in text
    assert "6 of the 8 held-out turns (75.0%): 6 truncated or redacted" in text
    assert "Not tested: 2 held-out conversations" in text


def test_costs_leave_out_turns_that_are_known_only_from_history(tmp_path):
    rollouts = [
        logged(n, ["spam", "ham"], usage=Usage(1000, 100), model="gpt-4o") for n in range(10)
    ]
    for rollout in rollouts:
        rollout.turns[0] = replace(rollout.turns[0], usage=None, from_history=True)
    found = compared(tmp_path, rollouts, "ham")
    assert found.results[0].cost == pytest.approx(2 * 0.0035)
    assert [(result.scored, result.costed) for result in found.results] == [(4, 2), (4, 2)]
    assert any("leaves out 2 turns known only" in note for note in found.notes)


def test_the_baseline_for_a_classifier_is_its_commonest_label(tmp_path):
    curated = logs_of(tmp_path, thirty("spam", "ham", "ham", "ham"))
    env = turn_environment(curated, eval_side="test")
    pg.evaluate(env, most_common_tool(curated), out=tmp_path / "run")
    assert {rollout.reply for rollout in pg.read_rollouts(tmp_path / "run")} == {"ham"}


@pytest.mark.parametrize(
    "replies",
    [
        thirty("Order # has shipped."),
        thirty("spam", "ham", "ham", "ham"),
        thirty('{"a": 1, "b": 2}', '{"b":2,"a":1}', '```json\n{"a":1,"b":2}\n```', '{"a": 2}'),
        [calling("say", {"message": text}) for text in thirty("It is # days late.")],
    ],
)
def test_check_passes_what_is_paid_by_design_and_fails_what_is_not(tmp_path, replies):
    env = turn_environment(logs_of(tmp_path, replies), eval_side="test")
    assert pg.check(env).passed
    agreement = env.reward

    async def lenient(rollout):
        return pg.Score(float(bool(rollout.reply)) or (await agreement(rollout)).value)

    env.reward = lenient
    assert not pg.check(env).passed


def test_self_agreement_compares_repeats_that_made_the_same_calls(tmp_path):
    find, other, pay = (calling(*c) for c in [("find", {"n": 1}), ("find", {"n": 2}), ("pay", {})])
    repeats = [
        logged(0, ["Which order is it?", find, pay], reward=1),
        logged(0, [find, pay], sample=1, reward=0),  # no answer key, but still the agent's work
        logged(0, ["What is the number?", other, pay], sample=2, reward=1),
    ]
    tasks = turn_tasks(curate(tmp_path, repeats), "train")
    assert {task.id: logged_turn(task).self_agreement for task in tasks} == {
        **{"t0/0/0": 0.5, "t0/0/1": 0, "t0/0/2": 1},
        **{"t0/2/0": 0.5, "t0/2/1": 0, "t0/2/2": None},
    }
