"""Which tasks `serve` offers, and under which split. Nothing listens here."""

import pytest

import pentagym as pg
from pentagym.bridges.nemo_gym.server import app
from pentagym.bridges.serving import Setup, server
from pentagym.bridges.tasks import digest_of
from pentagym.system.listener import Access

ENV = pg.Environment(["a", "b"], eval_tasks=["b"], reward=lambda rollout: 1)


@pytest.fixture
def served(monkeypatch):
    def served(split=None, task_id=None):
        found = []

        async def over_http(sessions, access, setup, say):
            found.append((sessions.held_out, list(setup.splits)))
            assert [task.prompt for task in setup.splits.get("train", ())] in ([], ["a"])

        monkeypatch.setattr(app, "over_http", over_http)
        rest = {"limits": pg.Limits(), "idle_timeout": 1, "say": print, "setup": Setup("env")}
        server.serve(ENV, "nemo-gym", Access(), split=split, task_id=task_id, **rest)
        return found[0]

    return served


def test_a_chosen_task_keeps_its_split(served):
    assert served(task_id="0") == (True, ["validation"])
    assert served(split="train", task_id="0") == (False, ["train"])


def test_a_trainer_gets_both_splits_and_no_held_out_task_to_train_on(served, caplog):
    assert served() == (True, ["train", "validation"])
    assert "are held-out tasks too" in caplog.text


def test_the_digest_in_exported_rows_never_changes():
    task = pg.Task("What is 2 + 3?", 5, "a", {"level": 1, "tags": ["sum"]})
    assert digest_of(task) == "0d5327743a877595c0ce0c57"
