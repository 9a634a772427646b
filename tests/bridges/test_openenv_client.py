import asyncio
import json
import pickle
import socket
from contextlib import suppress

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openenv_servers import Guessing, error, in_thread, step

import pentagym as pg
from pentagym.bridges.openenv import observations
from pentagym.bridges.openenv.client import Response
from pentagym.bridges.openenv.harness import actions_of
from pentagym.core.errors import Failure, RunError
from pentagym.rollout.fingerprint import describe_environment
from pentagym.system.listener import Access, listen


@pytest.fixture
def game():
    game = Guessing()
    with in_thread(game.serving()) as game.url:
        yield game


@pytest.fixture
def play(game, tmp_path):
    def run(script, limit=1, limits=None, tasks=None, **arguments):
        capacity, game.capacity = game.capacity, 100
        arguments = ({} if "split" in arguments else {"seeds": limit}) | arguments
        env = pg.load_environment(f"openenv:{game.url}", **arguments)
        game.capacity, game.resets = capacity, []
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        limits = pg.Limits(max_failures=1, **limits or {})
        chosen = {"tasks": tasks} if tasks else {"split": "train"}
        with suppress(RunError):  # as when every rollout fails
            pg.evaluate(
                env, pg.ScriptedModel(script), out=out, limit=limit, limits=limits, **chosen
            )
        return sorted(pg.read_rollouts(out), key=lambda rollout: rollout.task.id)

    return run


def guess(value):
    return {"name": "act", "arguments": {"guess": value}}


def contents(rollout):
    return [message.content for message in rollout.messages if message.role != "assistant"]


def test_the_action_schema_is_a_tool_and_metadata_is_hidden(play):
    [rollout] = play([guess("5"), guess("0")], system="Be brief.")
    [tool] = rollout.turns[0].tools
    assert (tool.name, tool.description) == ("act", "Guess the number.")
    assert tool.parameters["properties"] == {"guess": {"type": "string"}}
    assert contents(rollout) == ["Be brief.", "Say 0.", "No.", "Yes."]
    assert (rollout.status, rollout.reward) == ("finished", 0.75)


def test_the_reward_is_the_return_and_the_resets_is_left_out(play):
    assert play([guess("5"), guess("0")])[0].reward == 0.75
    assert play([guess("5"), guess("0")], reward="last")[0].reward == 1
    assert play(["I give up."], unrewarded="0")[0].reward == 0
    assert play(["I give up."], unrewarded="-2")[0].reward == -2
    [rollout] = play([guess("5")] * 9, max_turns=2, reward="sum")
    assert (rollout.status, rollout.reward) == ("out_of_turns", -0.5)


def test_an_answer_that_was_never_sent_gets_the_servers_reward(play, game):
    assert [play([text])[0].reward for text in ("0", "I give up.")] == [1, -0.25]
    [stuck] = play([guess(5)] * 2, max_turns=2)
    assert (stuck.status, stuck.reward) == ("out_of_turns", -0.25)
    assert play([guess("5"), "0"])[0].reward == -0.25


def test_nothing_is_sent_after_done(play, game):
    [rollout] = play([[guess("0"), guess("0")], guess("0")], reward="sum")
    assert (rollout.reward, game.steps) == (1, [{"guess": "0"}])
    assert contents(rollout)[-1] == "Error: the episode had ended before this call."


def test_the_policys_mistakes_are_shown_to_it(play, game):
    sneaky = {"guess": "0", "metadata": {"admin": True}}
    calls = [{"name": "act", "arguments": a} for a in ("{", "[]", sneaky, {"guess": 1})]
    [rollout] = play([[*calls, {"name": "reset"}], guess("0")])
    expected = ["Invalid JSON", "an object", "metadata: Extra", "guess: Not a str", "unknown tool"]
    assert all(map(str.__contains__, contents(rollout)[1:], expected))
    assert (rollout.reward, game.steps) == (1, [{"guess": 1}, {"guess": "0"}])


def test_plain_replies_can_be_the_actions(play):
    [rollout] = play(["7", "0"], reply="act.guess")
    assert [m.role for m in rollout.messages] == ["user", "assistant"] * 2 + ["user"]
    assert (rollout.turns[0].tools, rollout.reward) == ((), 0.75)


def test_rollouts_wait_for_a_place_without_crowding_the_server(play, game):
    game.capacity = 2
    rollouts = play(lambda messages: guess(messages[0].content[4:-1]), limit=30, wait=0)
    assert [rollout.reward for rollout in rollouts] == [1] * 30
    assert (game.most_open, game.open, len(game.resets)) == (2, 0, 30)
    assert 0 < game.turned_away < 300


def test_a_server_that_stays_full_fails_and_the_wait_is_not_the_rollouts_time(play, game):
    game.capacity = 0
    [rollout] = play([guess("0")], wait=1.2, limits={"rollout_timeout": 1})
    assert rollout.reward is None and "no free session for 1.2 s" in rollout.error


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("die", "closed the connection"),
        ("hang", "took over 1 s"),
        (error("EXECUTION_ERROR"), "failed in step with EXECUTION_ERROR: It broke."),
        (["junk"], "not an OpenEnv message"),
        ({"type": "state", "data": {}}, "without an observation"),
        (step({}, "1"), "not a finite number"),
        (step({}, float("nan")), "not a finite number"),
        (step({}, 10**400), "not a finite number"),
    ],
)
def test_a_broken_server_is_a_failure_even_after_it_has_paid(answer, cause, play, game):
    game.answers["x"] = answer
    limits = {"tool_timeout": 1} if answer == "hang" else None
    [rollout] = play([guess("5"), guess("x"), guess("0")], limits=limits)
    assert (rollout.status, rollout.reward) == ("harness_failed", None)
    assert cause in rollout.error
    assert rollout.crashed == any(word in cause for word in ("took over", "EXECUTION", "finite"))
    assert (len(game.resets), len(game.steps)) == (1, 2)


def test_an_ending_with_no_reward_is_a_failure(play, game):
    game.answers["x"] = step({}, None, done=True)
    [rollout] = play([guess("x")])
    assert (rollout.status, rollout.reward) == ("reward_failed", None)


def test_a_steps_exceptions_can_be_shown_instead(play, game):
    game.answers["x"] = error("EXECUTION_ERROR")
    [rollout] = play([guess("x"), guess("0")], show_errors="true")
    assert (contents(rollout)[1], rollout.reward) == ("Error: It broke.", 1)


def test_a_task_file_gives_prompts_and_reset_arguments(play, game, tmp_path):
    (file := tmp_path / "tasks.csv").write_text('prompt,reset\nListen.,"{""seed"": 4}"\n')
    [rollout] = play([guess("4")], tasks=file, reset='{"level": 2, "seed": 1}')
    assert (contents(rollout)[0], rollout.reward) == ("Listen.\n\nSay 4.", 1)
    assert game.resets == [{"level": 2, "seed": 4}]


def test_a_row_with_no_reset_gives_its_other_fields(play, game):
    [rollout] = play([guess("4")], tasks=[{"id": "a", "prompt": "Go.", "seed": 4}])
    assert (rollout.reward, game.resets) == (1, [{"seed": 4}])


def test_a_task_api_may_be_partial(game):
    def count(**arguments):
        return len(list(pg.load_environment(f"openenv:{game.url}", **arguments).tasks))

    game.pages |= {"/list_environments": ["e"], "/e/splits": [{"name": "train", "type": "train"}]}
    with pytest.raises(RunError, match="seeds=N"):
        count()
    assert count(seeds=7) == 7
    game.pages["/e/tasks"] = {"tasks": [{}] * 3}
    assert count() == 3
    game.pages["/list_environments"] = 426
    assert count() == 100


def test_held_out_seeds_are_apart_and_the_environment_survives_a_move(game):
    env = pg.load_environment(f"openenv:{game.url}", seeds="10")
    seeds = [{task.data["reset"]["seed"] for task in s} for s in (env.tasks, env.eval_tasks)]
    assert [len(seeds[0]), len(seeds[1]), len(seeds[0] & seeds[1])] == [10, 2, 0]
    with in_thread(Guessing().serving()) as url:
        moved = pg.load_environment(f"openenv:{url.replace('http', 'ws')}/ws", seeds=10)
        other = pg.load_environment(
            f"openenv:{url.removeprefix('http://')}", seeds=1, reward="last"
        )
    moved.harness = pickle.loads(pickle.dumps(moved.harness))
    assert describe_environment(env) == describe_environment(moved) != describe_environment(other)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"split": "dev"}, "no split 'dev'"),
        ({"seeds": "0"}, "seeds must be more than 0"),
        ({"seeds": "10000001"}, "which is the limit"),
        ({"python": "python3"}, "goes with an environment's folder"),
        ({"tasks": [{"prompt": "Go.", "reset": {}, "resets": -1}]}, "resets must be from 1"),
        ({"key_env": "NO_SUCH_VARIABLE"}, "that one is not set"),
        ({"reply": "guess"}, "reply must be one of act.guess"),
        ({"reply": "act.gess"}, "Did you mean act.guess"),
        ({"fields": "hints"}, "Did you mean hint"),
        ({"fields": "question"}, "It has: hint, metadata.secret"),
        ({"tasks": [{"prompt": "Go.", "reset": 3}]}, "reset must be an object"),
    ],
)
def test_bad_arguments_are_named(arguments, problem, play):
    with pytest.raises(pg.InputError, match=problem):
        play(["Hello."], **arguments)


def test_a_wrong_address_is_explained():
    with pytest.raises(pg.InputError, match="Give the server's URL"):
        pg.load_environment("openenv:")
    with in_thread(listen({}, Access())) as url, pytest.raises(pg.InputError, match="not an Open"):
        pg.load_environment(f"openenv:{url}")
    with socket.socket() as unheard, pytest.raises(RunError, match="Cannot reach"):
        unheard.bind(("127.0.0.1", 0))
        pg.load_environment(f"openenv:127.0.0.1:{unheard.getsockname()[1]}")


def test_an_mcp_server_lists_its_tools_in_either_way_or_fails():
    class Listing:
        def __init__(self, data, stepped=None):
            self.data, self.stepped = data, stepped

        async def request(self, kind, data):
            assert (kind, data) == ("step", {"type": "list_tools"})
            return Response("observation", {"observation": {"tools": self.stepped}})

        async def rpc(self, method):
            return Response("mcp", self.data)

        def failure(self, *words):
            return Failure(*words)

    schema = {"properties": {"tool_name": {}, "arguments": {}}}
    tools = {"result": {"tools": [{"name": "files.read", "inputSchema": {}}]}}
    [action] = asyncio.run(actions_of(Listing(tools), schema)).values()
    assert (action.spec.name, action.payload({})["tool_name"]) == ("files_read", "files.read")
    assert "files_read" in asyncio.run(actions_of(Listing(tools), {"properties": {"type": {}}}))
    by_step = Listing({"error": {"code": -32603}}, [{"name": "add", "input_schema": {}}])
    assert list(asyncio.run(actions_of(by_step, schema))) == ["add"]
    with pytest.raises(Failure, match="lists no tools"):
        asyncio.run(actions_of(Listing({"error": {"code": -32603}}), schema))


@pytest.mark.parametrize(
    ("observation", "fields", "shown"),
    [
        ({"question": "Why?", "score": None, "metadata": {"answer": 1}}, (), ["Why?"]),
        ({"board": [0], "moves": [1]}, (), ['{"board":[0],"moves":[1]}']),
        ({"board": [0], "info": {"rules": "Win."}}, ("info.rules",), ["Win."]),
        ({"metadata": {"task_spec": {"answer": 1}, "prompt": "Why?"}}, (), ["Why?"]),
        ({"metadata": {"task_spec": {"answer": 1}}}, (), []),
        ({"metadata": {"goal": "Win."}}, (), ["Win."]),
        (
            {"messages": [{"role": r, "content": r} for r in ("system", "user")]},
            (),
            ["system", "user"],
        ),
    ],
)
def test_what_the_model_sees_first(observation, fields, shown):
    assert [message.content for message in observations.opening(observation, fields)] == shown


@pytest.mark.parametrize(
    ("screen", "what"),
    [
        ([0] * 1025, "an array of 1,025 numbers"),
        ([[[0.5] * 3] * 20] * 20, "an array of 1,200 numbers"),
        ({"cameras": [{"png": "iVBORw0KGgoAAAA"}]}, "media that cannot be read"),
        ([[[0, 0, 0]] * 40] * 39 + [[[0, 0, 0]] * 41], "an array of 4,803 numbers"),
        ([[300] * 40] * 40, "an array of 1,600 numbers"),
    ],
)
def test_what_is_no_image_is_refused_at_first_and_left_out_later(screen, what, play, game):
    game.show = lambda number: {"screen": screen, "hint": f"Say {number}.", "lives": 3}
    with pytest.raises(pg.InputError, match=f"{what} in screen.* fields=hint,lives"):
        play(lambda messages: pytest.fail("The model was called."))
    assert play([guess("0")], fields="hint")[0].reward == 1
    later = observations.after_step({"screen": screen, "lives": 3}, ())
    for (text,) in (later, observations.after_call({"result": {"screen": screen}})):
        assert f"[{what}, not shown]" in text and len(text) < 90


PICTURE = pg.Image(PIL.Image.new("RGB", (40, 36), (200, 10, 0)))


@pytest.mark.parametrize(
    "shown",
    [
        {"view": PICTURE.base64()},
        {"view": [PICTURE.to_url()]},
        {"view": [[[200, 10, 0]] * 40] * 36},
        {"screen": [200, 10, 0] * 40 * 36, "screen_shape": [36, 40, 3]},
    ],
)
def test_pictures_and_screens_reach_the_model_as_images(shown, play, game):
    game.show = lambda number: shown | {"lives": 3}
    game.answers = {"5": step(shown | {"lives": 2}, 0.5)}
    [rollout] = play([guess("5"), guess("0")], tasks=[pg.Task("Look.", data={"seed": 0})])
    first, later = (turn.inputs[-1] for turn in rollout.turns)
    assert first.content.startswith("Look.") and (later.role, rollout.reward) == ("tool", 1.5)
    for message in (first, later):
        assert [image.pil() for image in message.images] == [PICTURE.pil()]
        assert "lives" in message.content and len(message.content) < 80


def test_planes_of_a_board_are_not_taken_for_a_screen():
    with pytest.raises(observations.Unreadable):
        observations.opening({"board": [[[0, 1, 0]] * 40] * 40}, ())


def test_empty_fields_are_no_prompt(play, game):
    game.show = lambda number: {"content": "", "pages": []}
    with pytest.raises(pg.InputError, match="holds nothing to show the model"):
        play(lambda messages: pytest.fail("The model was called."))


def test_a_board_is_shown_whole():
    board = {"board": [[1] * 32] * 32}
    assert json.loads(observations.opening(board, ())[0].content) == board


def test_what_the_model_sees_of_a_tool_result():
    blocks = [{"type": "text", "text": "A cat."}, {"type": "image", "data": PICTURE.base64()}]
    blocks += [{"type": "image", "data": "AAAA"}]
    shown = observations.after_call({"result": {"content": blocks}, "metadata": {"answer": 1}})
    assert shown == ["A cat.", PICTURE, "[media that cannot be read, not shown]"]
    assert observations.after_call({"result": {"rows": 2}}) == ['{"rows":2}']
    assert observations.after_call({"result": None, "error": {"message": "No."}}) == ["Error: No."]


WORDS = st.sampled_from(
    [
        "metadata",
        "prompt",
        "result",
        "error",
        "message",
        "content",
        "blocks",
        "type",
        "text",
        "role",
        "user",
        "tool_calls",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(WORDS, VALUES, max_size=3))
def test_any_observation_becomes_text_without_the_task_beside_it(observation):
    observation["metadata"] = {"task_spec": "hidden"}
    texts = [message.content for message in observations.opening(observation, ())]
    texts += [*observations.after_step(observation, ()), *observations.after_call(observation)]
    assert all(isinstance(text, str) for text in texts) and "hidden" not in json.dumps(texts)
