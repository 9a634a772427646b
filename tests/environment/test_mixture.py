import json
from collections import Counter

import pytest
from tiny_models import folder_of

import pentagym as pg
from pentagym.environment import mixture


def parts():
    right = pg.Environment(
        [{"prompt": f"a{n}", "id": f"own{n}"} for n in range(30)],
        eval_tasks=[{"prompt": f"held{n}", "id": f"own{n}"} for n in range(4)],
        harness=pg.ToolLoop(system="A"),
        reward=lambda r: (
            r.task.id.startswith("own") and not r.task.data and r.messages[0].content == "A"
        ),
        max_tokens=2,
    )
    wrong = pg.Environment(
        [f"b{n}" for n in range(30)],
        eval_tasks=[f"held{n}" for n in range(12)],
        reward=lambda r: 0 / (r.task.prompt != "held0"),
        max_tokens=5,
    )
    return {"right": right, "wrong": wrong}


def test_each_environment_keeps_its_own_stages_and_is_reported_alone(tmp_path):
    summary = pg.evaluate(
        pg.mix(parts(), weights={"right": 3}), pg.ScriptedModel(["ok"]), out=tmp_path
    )
    figures = {n: (p.rollouts, p.failed, p.mean_reward) for n, p in summary.environments.items()}
    assert figures == {"right": (4, 0, 1), "wrong": (11, 1, 0)}
    assert summary.interval[0] < summary.mean_reward == 0.75 < summary.interval[1]
    assert {r.task.id for r in pg.read_rollouts(tmp_path)} >= {"right/own0", "wrong/0"}


def test_a_limit_is_shared_out_by_weight(tmp_path):
    env, model = pg.mix(parts(), weights={"right": 3}), pg.ScriptedModel(["ok"])
    summary = pg.evaluate(env, model, split="train", limit=20, out=tmp_path)
    assert [part.rollouts for part in summary.environments.values()] == [15, 5]


def test_training_draws_by_weight_and_reports_each_environment(tmp_path):
    env = pg.mix(parts(), weights={"right": 3})
    options = {"steps": 2, "tasks_per_step": 4, "samples": 2, "entropy": 0.01}  # its only signal
    result = pg.train(env, folder_of("llama"), out=tmp_path, **options)
    trained = [r for r in pg.read_rollouts(tmp_path) if r.phase == "train"]
    lengths = Counter((r.task.id[:5], len(r.turns[0].tokens.sampled_ids)) for r in trained)
    assert lengths == {("right", 2): 12, ("wrong", 5): 4}
    assert result.environments["right"]["reward_after"] == 1
    assert result.environments["wrong"]["failed_before"] == 1
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert row["environments"]["wrong"]["mean_reward"] == 0


def test_an_address_names_a_mixture():
    env = pg.load_environment("mix:order-number=2,code-repair")
    assert [task.id.split("/")[0] for task, _ in zip(env.tasks, range(3), strict=False)] == [
        "order-number",
        "code-repair",
        "order-number",
    ]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (
            lambda: pg.mix(parts(), weights={"rigth": 2}),
            "rigth, which is not in the mixture. Did you mean right",
        ),
        (lambda: pg.mix(parts(), weights={"right": 0}), "weight of right must be more than 0"),
        (lambda: pg.mix(list(parts().values())), "names"),
        (lambda: pg.mix({"inner": pg.mix(parts())}), "another mixture"),
        (lambda: pg.mix("order-number"), "a list of addresses"),
        (lambda: pg.mix(["order-number", "order-number"]), "twice"),
        (lambda: pg.mix(parts(), weights=[3, 1]), "weights go by name"),
        (lambda: mixture.find("order-number=lots"), "not a number"),
        (lambda: mixture.find("order-number,order-number"), "twice"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(make, said):
    with pytest.raises(pg.InputError, match=said):
        make()
