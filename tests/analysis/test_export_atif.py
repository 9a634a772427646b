import json

import pytest
from atif_runs import make_run

import pentagym as pg
from pentagym.traces import import_traces


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("atif")
    rollouts = make_run(folder / "run")
    assert pg.export(folder / "run", "atif", out=folder / "atif").rows == 4
    return folder, rollouts


def meaning(call):
    try:
        return call.name, json.loads(call.arguments.strip() or "{}")
    except ValueError:
        return call.name, call.arguments


def branches(rollout):
    def said(turns):
        messages = [m for turn in turns for m in (*turn.inputs, turn.reply)]
        return [(m.role, m.content, m.reasoning, [*map(meaning, m.tool_calls)]) for m in messages]

    return sorted((said(rollout.branch(leaf)) for leaf in rollout.leaves()), key=repr)


def test_import_reads_it_back(exported):
    folder, ours = exported
    import_traces([folder / "atif"], out=folder / "back")
    back = {rollout.task.id: rollout for rollout in pg.read_rollouts(folder / "back")}
    assert back.keys() == ours.keys() and len(ours["forks"].leaves()) == 2
    for name, rollout in ours.items():
        assert branches(back[name]) == branches(rollout)
        assert (back[name].score, back[name].error) == (rollout.score, rollout.error)
        assert (back[name].reply, len(back[name].turns)) == (rollout.reply, len(rollout.turns))
        assert (back[name].task.answer, back[name].turns[0].tools) == ("5", rollout.turns[0].tools)


def test_each_call_has_its_whole_prompts_ids(exported):
    folder, ours = exported
    written = json.loads((folder / "atif" / "plain.0.json").read_text())
    first, second = (turn.tokens for turn in ours["../plain é"].turns)
    metrics = written["steps"][-1]["metrics"]
    assert metrics["prompt_token_ids"] == first.prompt_ids + first.sampled_ids + second.prompt_ids
    assert metrics["completion_token_ids"] == second.sampled_ids
    assert written["agent"]["model_name"] == "scripted"


def test_min_reward_and_a_folder_that_is_in_use(exported):
    folder, _ = exported
    result = pg.export(folder / "run", "atif", out=folder / "best", min_reward=1)
    assert (result.rows, result.left_out) == (1, {"reward below 1": 2, "failed": 1})
    with pytest.raises(pg.InputError, match="exists already"):
        pg.export(folder / "run", "atif", out=folder / "best")
    with pytest.raises(pg.InputError, match="Nothing to export"):
        pg.export(folder / "run", "atif", out=folder / "none", min_reward=9)
    assert not (folder / "none").exists() and not list(folder.glob(".*"))
