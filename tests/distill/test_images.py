"""Logs with screenshots, through `distill`."""

import json

import pytest
from tiny_models import folder_of
from vision_models import noise, vision_checkpoint

import pentagym as pg
from pentagym.core.dialects.chat import write_message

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


def test_a_text_only_student_is_refused_before_it_trains(logs, tmp_path):
    with pytest.raises(pg.InputError, match="cannot take an image"):
        pg.distill(logs, folder_of("llama"), out=tmp_path, **SIZES)
    assert not (tmp_path / "sft").exists()
