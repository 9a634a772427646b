import json
from dataclasses import replace

import pytest

import pentagym as pg
from pentagym.core.rollout import Turn, Usage
from pentagym.runs.cost import spend
from pentagym.runs.cost.prices import Prices, Pricing

CACHED = Usage(10_000, 50, cached_tokens=9_500)
SONNET = "claude-sonnet-4-5-20250929"


def called(*usages, model=None, cost=None):
    turns = [Turn(None, (), pg.Message("assistant"), usage=u, model=model) for u in usages]
    return pg.Rollout(pg.Task("t"), turns=turns, cost=cost)


@pytest.mark.parametrize(
    ("price", "fields", "low", "high"),
    [
        ((3, 15, 0.3), {}, 0.0051, 0.0051),
        ((3, 15, 0.3), {"cost": 7}, 0.0051, 0.0051),
        ((3, 15), {"cost": 7}, 7, 7),
        ((6, 30), {"model": SONNET}, 0.0102, 0.0102),
        ((3, 15), {}, 0.00225, 0.03075),
        (None, {"model": SONNET}, 0.0051, 0.0051),
        (None, {"model": SONNET, "cost": 7}, 7, 7),
    ],
)
def test_cached_tokens_are_charged_at_their_price(price, fields, low, high):
    cost = Pricing(Prices.of(price)).of_tokens(called(CACHED, **fields))
    assert (cost.low, cost.high) == pytest.approx((low, high))
    assert (cost.amount is None) == (low != high)


def test_writing_the_cache_costs_more():
    written = called(Usage(1000, 0, cache_write_tokens=1000), model=SONNET)
    for prices in (Prices(), Prices(3, 15)):
        assert Pricing(prices).of_tokens(written).amount == pytest.approx(0.00375)


def test_a_tier_goes_by_each_call():
    short, long = [Usage(150_000, 0)] * 2, [Usage(300_000, 0)]
    costs = [Pricing().of_tokens(called(*calls, model=SONNET)) for calls in (short, long)]
    assert [cost.amount for cost in costs] == pytest.approx([0.9, 1.8])
    assert "3 in, 15 out, 0.3 cached per million tokens, and more" in costs[0].source


@pytest.mark.parametrize(
    ("model", "base_url", "known"),
    [
        ("gpt-4o-2024-08-06", "https://api.openai.com/v1", True),
        ("openai/gpt-4o", "http://127.0.0.1:4000/v1", True),
        ("deepseek-chat", "https://api.deepseek.com", True),
        ("gpt-4o", None, False),
        ("someone/gpt-4o", "http://127.0.0.1:8000/v1", False),
        ("claude-sonnet-4-5-distilled", "http://127.0.0.1:8000/v1", False),
        ("deepseek-r1:7b", "http://127.0.0.1:11434/v1", False),
        ("gpt-oss-20b", "http://127.0.0.1:8000/v1", False),
    ],
)
def test_only_a_model_that_is_surely_the_listed_one_has_its_price(model, base_url, known):
    cost = Pricing(Prices(), model, base_url).of_tokens(called(Usage(100, 10)))
    assert (cost is not None) == known


@pytest.mark.parametrize("given", [((1, 2, 3, 4), None), ((1, 2), 3), (None, -1), (2.5, None)])
def test_bad_prices_are_refused(given):
    with pytest.raises(pg.InputError, match="price"):
        Prices.of(*given)


class Metered(pg.ScriptedModel):
    async def complete(self, request):
        return replace(await super().complete(request), usage=Usage(1000, 0))


def test_attempts_that_a_resume_replaced_are_paid_for(tmp_path):
    def reward(rollout):
        if rollout.task.id == "0" and not (tmp_path / "up").exists():
            raise pg.Failure("The judge is down.")
        return 1

    env = pg.Environment([{"prompt": str(n)} for n in range(4)], reward=reward)
    first = pg.evaluate(env, Metered(["x"]), out=tmp_path / "new", price=(1000, 0))
    (tmp_path / "up").touch()
    second = pg.evaluate(env, Metered(["x"]), out=tmp_path / "new", price=(1000, 0))
    assert (first.failed, first.cost, second.failed, second.cost) == (1, 4, 0, 5)
    pg.evaluate(env, Metered(["x"]), out=tmp_path / "old", price=(2000, 0))
    found = pg.compare([tmp_path / "old", tmp_path / "new"])
    assert ([r.cost for r in found.results], found.cost_ratio) == ([8, 5], 5 / 8)


def test_an_hourly_price_covers_every_invocation(tmp_path, monkeypatch):
    clock = iter(range(0, 10**6, 1800))
    monkeypatch.setattr(spend, "perf_counter", lambda: next(clock))
    env = pg.Environment([{"prompt": str(n)} for n in range(8)], reward=lambda _: 1)

    def cost(out, limit):
        options = {"out": tmp_path / out, "limit": limit, "price_per_hour": 4}
        return pg.evaluate(env, pg.ScriptedModel(["x"]), **options).cost

    assert [cost("new", 2), cost("new", None), cost("new", None), cost("old", None)] == [2, 4, 4, 2]
    runs = [tmp_path / "old", tmp_path / "new"]
    assert pg.compare(runs, price_per_hour={"new": 1}).cost_ratio == 0.5
    run = json.loads((tmp_path / "new/run.json").read_text())
    run["timing"] = {"seconds": 1800, "attempts": 2}  # as a kill leaves it
    (tmp_path / "new/run.json").write_text(json.dumps(run))
    assert pg.compare(runs).results[1].cost == 8
