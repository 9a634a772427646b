"""Logs with screenshots, through `distill`."""

import json

import PIL.Image
import pytest
from tiny_models import folder_of
from vision_models import noise, vision_checkpoint

import pentagym as pg
from pentagym.core.dialects.chat import write_message
from pentagym.distill.handover.prompts import TrainedPrompts

SIZES = {"sft_steps": 4, "sft_lr": 1e-2, "steps": 0, "eval_limit": 3, "max_tokens": 3}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Requests that differ only in their screenshots."""
    path, reply = tmp_path_factory.mktemp("l") / "logs.jsonl", {"role": "assistant", "content": "A"}
    asked = (write_message(pg.Message.of("user", noise(seed), "What?")) for seed in range(40))
    rows = ({"request": {"model": "m", "messages": [one]}, "response": reply} for one in asked)
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_every_stage_is_shown_the_images_at_one_size(logs, tmp_path):
    result = pg.distill(logs, vision_checkpoint("idefics3"), out=tmp_path, image_size=16, **SIZES)
    base, tuned = (
        {r.task.id: r.turns[0] for r in pg.read_rollouts(tmp_path / "test" / stage)}
        for stage in ("base", "sft")
    )
    assert len({turn.inputs[0].images for turn in tuned.values()}) == 3
    assert all(turn.tokens.prompt_ids == base[at].tokens.prompt_ids for at, turn in tuned.items())
    assert result.reward_after is not None
    assert (tmp_path / "report.html").is_file()


def test_the_plan_counts_the_vision_towers_time(logs, tmp_path, monkeypatch):
    from pentagym.distill.estimates import timing

    def slow(model, load):
        assert (load.images, measured(model, load) >= 0) == (1, True)
        return 60.0

    measured = timing._image_seconds
    monkeypatch.setattr(timing, "_image_seconds", slow)
    model = vision_checkpoint("qwen2_vl")
    result = pg.distill(logs, model, out=tmp_path, plan=True, max_minutes=1e4, **SIZES)
    assert result.plan.stages["test"] >= 6  # three tasks, before and after


def test_a_text_only_student_is_refused_before_it_trains(logs, tmp_path):
    with pytest.raises(pg.InputError, match="cannot take an image"):
        pg.distill(logs, folder_of("llama"), out=tmp_path, **SIZES)
    assert not (tmp_path / "sft").exists()


@pytest.mark.parametrize("command", [pg.evaluate, pg.train])
def test_a_text_only_model_is_refused_before_any_rollout(tmp_path, command):
    tasks = [pg.Task("Text", "A"), pg.Task(["What?", noise(1)], "A", "shown")]
    env = pg.Environment(tasks=tasks, harness=pg.ToolLoop([]), reward=lambda rollout: 1.0)
    with pytest.raises(pg.InputError, match=r"Task shown: .* cannot take an image"):
        command(env, folder_of("llama"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_hand_over_tells_calls_apart_by_their_images():
    def asked(colour, size=(8, 8), count=1):
        return [
            pg.Message.of("user", "What?", *[pg.Image(PIL.Image.new("RGB", size, colour))] * count)
        ]

    trained = TrainedPrompts.starting_with(asked("red"), ())
    for choice, colour in enumerate(["red", "blue"]):
        trained.add(asked(colour), (), choice)
    alike = trained.neighbours(asked((250, 5, 5)))
    assert alike.support(0) > 0.5 > -0.5 > alike.support(1)
    assert trained.neighbours(asked("green", (30, 8))).nearest < 0.5 < alike.nearest < 0.99
    assert trained.exceeded_by(asked("red", count=5))
