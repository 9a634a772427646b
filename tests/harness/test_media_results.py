"""Images from tools, and what each stage after them does with them."""

import copy
import re

import PIL.Image
import pytest
from made_media import PDF, SOUND, media_of, picture
from random_conversations import read_back
from stored_runs import call, run_one

import pentagym as pg
from pentagym.bridges.serving import mcp
from pentagym.bridges.serving.sessions import Sessions
from pentagym.bridges.trainers.dataset import Catalog
from pentagym.core.dialects.chat import write_message
from pentagym.harness.agents.command import prompt_text
from pentagym.harness.mcp import connection
from pentagym.models.controls import emulate_controls
from pentagym.reward import judge_group, judge_reference, judge_rubric
from pentagym.system.threads import run_sync

A, B, RED = picture(1), picture(2), PIL.Image.new("RGB", (4, 4), "red")
ASKED = pg.Task(["Which?", A], B)


def looking(result):
    def look():
        """Look."""
        return result

    return pg.ToolLoop([look])


@pytest.mark.parametrize(
    ("result", "parts"),
    [
        (A, (A,)),
        (RED, (pg.Image(RED),)),
        (["Before", RED, {"x": 1}, PDF], ("Before", pg.Image(RED), '{"x":1}', PDF)),
        ({"page": 1, "shot": A}, ('{"page":1,"shot":"[attachment 1]"}', A)),
        (copy.deepcopy(pg.Done(["Bye", A])), ("Bye", A)),
        (A.data, (A,)),
        (write_message(pg.Message.of("user", "Here", A))["content"], ("Here", A)),
        ({"type": "image", "data": A.base64(), "mimeType": "image/png"}, (A,)),
        ({"type": "image", "source": "a.png"}, ('{"type":"image","source":"a.png"}',)),
        (b"ID3 tags", ('"ID3 tags"',)),
        (["a", "b"], ('["a","b"]',)),
    ],
)
def test_a_tool_may_return_media(result, parts):
    rollout = run_one([call("look"), "Done."], looking(result))
    assert rollout.messages[2].parts == parts
    assert len(rollout.turns) == (1 if isinstance(result, pg.Done) else 2)


def test_a_served_environment_sends_media_over_mcp():
    env = pg.Environment([ASKED], harness=looking(["It", B, SOUND, PDF]), reward=lambda r: 1)

    async def play():
        sessions = Sessions(env, env.tasks, pg.Limits(), 60, lambda rollout: None)
        attempt = await sessions.open().attempt()
        calls = (mcp.types.CallToolRequestParams(name=n) for n in ("pentagym_task", "look"))
        results = [await mcp._call(attempt, one) for one in calls]
        await sessions.close()
        return [connection._text(result).parts for result in results]

    assert run_sync(play()) == [("Which?", A), ("It", B, SOUND, PDF)]


def judge(seen):
    def reply(messages):
        seen.append(media_of(messages))
        line, scale = re.search(r"(VERDICT \w+ 1:) <(\w+)", messages[0].content).groups()
        return f"{line} {'yes' if scale == 'yes' else 10}"

    return pg.ScriptedModel(reply)


@pytest.mark.parametrize(
    ("make", "shown"),
    [(lambda model: judge_rubric(model, "Right"), [A, PDF]), (judge_reference, [A, B])],
)
def test_a_judge_sees_the_media(make, shown):
    reward = make(judge(seen := []))
    assert run_one([call("look"), "That."], looking(PDF), reward, ASKED).reward == 1
    assert seen == [shown]


def test_a_judge_sees_an_image_deep_in_the_reference():
    task, reward = pg.Task("Draw", {"charts": [B]}), judge_reference(judge(seen := []))
    assert (run_one(["That."], None, reward, task).reward, seen) == (1, [[B]])


def test_a_group_judge_tells_attempts_apart_by_their_images(tmp_path):
    shots, seen = iter([A, B]), []

    def look():
        """Look."""
        return next(shots)

    def reply(messages):
        seen.append(set(media_of(messages)))
        key = re.search(r"VERDICT \w+", messages[0].content)[0]
        return f"{key} 1: 10\n{key} 2: 0"

    env = pg.Environment(
        ["Hi"], harness=pg.ToolLoop([look]), reward=judge_group(pg.ScriptedModel(reply))
    )
    pg.evaluate(env, pg.ScriptedModel([call("look"), "That."]), out=tmp_path, samples=2)
    assert (seen, {r.reward for r in pg.read_rollouts(tmp_path)}) == ([{A, B}], {0, 1})


class TextOnly(pg.ScriptedModel):
    async def complete(self, request):
        return await emulate_controls(request, super().complete)


def test_what_takes_only_text_refuses_by_name():
    for rollout in (
        run_one(["That."], None, judge_rubric(TextOnly(["?"]), "Right"), ASKED),
        run_one(["That."], with_user(TextOnly(["?"])), task=ASKED),
    ):
        assert (rollout.reward, "cannot take an image" in rollout.error) == (None, True)
    with pytest.raises(pg.InputError, match="has an image, but a program takes only text"):
        prompt_text(ASKED, None)
    with pytest.raises(pg.InputError, match="has an image, and this trainer"):
        Catalog(pg.Environment([ASKED], reward=lambda rollout: 1))


def with_user(model):
    return pg.ToolLoop(user=pg.SimulatedUser(model, briefing=lambda task: "Ask."))


def test_a_simulated_user_sees_what_it_sent():
    seen = []
    user = pg.ScriptedModel(lambda messages: seen.extend(messages) or "[END]")
    assert run_one(["That."], with_user(user), task=ASKED).reward == 1
    assert [(m.role, m.images) for m in seen[1:]] == [
        ("user", (A,)),
        ("assistant", ()),
        ("user", ()),
    ]


@pytest.mark.parametrize("scheme", ["traces", "replay"])
def test_replay_shows_each_task_its_own_images(tmp_path, scheme):
    def conversation(n):
        look, save = pg.ToolCall("a", "get_screen", "{}"), pg.ToolCall("b", "save", f'{{"n":{n}}}')
        yield pg.Message.of("user", "Do this.", picture(n))
        yield pg.Message("assistant", tool_calls=(look,))
        yield pg.Message.of("tool", picture(n + 50), tool_call_id="a")
        yield pg.Message("assistant", "Which one?")
        yield pg.Message.of("user", picture(n + 100))
        yield pg.Message("assistant", tool_calls=(save,))
        yield pg.Message("tool", "Saved.", tool_call_id="b")
        yield pg.Message("assistant", "Done.")

    rows = [{"messages": [*map(write_message, conversation(n))], "reward": 1} for n in range(20)]
    env = pg.load_environment(f"{scheme}:{read_back(tmp_path, rows)[0].out}")

    def policy(messages):
        n = messages[0].images[0].width - 8
        logged = list(conversation(n))
        assert media_of(messages) == media_of(logged[: len(messages)])
        return logged[len(messages)]

    pg.evaluate(env, pg.ScriptedModel(policy), out=tmp_path / "eval")
    rollouts = list(pg.read_rollouts(tmp_path / "eval"))
    assert {rollout.reward for rollout in rollouts} == {1}
    assert max(len(media_of(rollout.messages)) for rollout in rollouts) == 3
    assert len(rollouts) % (4 if scheme == "traces" else 1) == 0
