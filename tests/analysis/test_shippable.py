"""What `tune` writes can be enforced as it is."""

import json
from random import Random

import pytest

from gateway.cli.measuring import tune
from gateway.plan.loading.load import load
from gateway.telemetry.percentile import percentile
from tests.support import logs
from tests.support.logs import around
from tests.support.rig import Rig
from tests.support.traffic import poisson
from tests.support.upstreams import CHAT, Llm, answers


@pytest.fixture
def tuned(tmp_path, capsys):
    def run(stages, lines, others=(), **pipeline):
        """The pipeline as it is enforced, and the figures."""
        chat = {"budget_ms": 1000, "mode": "observe", "stages": stages, **pipeline}
        plan, log = tmp_path / "plan.yaml", tmp_path / "log.jsonl"
        pipelines = {"chat": chat, **dict(others)}
        plan.write_text(json.dumps({"upstreams": {"u": {"kind": "openai", "urls": "u"}}, "pipelines": pipelines}))
        log.write_text(logs.text(lines))
        tune.run(plan, [log], plan, as_json=True)
        loaded = load(plan, text=plan.read_text().replace('"observe"', '"enforce"'))
        assert list(map(str, loaded.warnings)) == []
        return loaded.plan, json.loads(capsys.readouterr().out)["pipelines"]["chat"]

    return run


def budgets(plan):
    return {stage.name: stage.budget_ms for stage in plan.pipelines["chat"].stages}


def called(*names, **keys):
    return [{"name": name, "upstream": "u", **keys} for name in names]


def any_stage(name, rng):
    keys = [
        {"budget_ms": rng.choice([5, 300, 2000])},
        {"budget_ms": 200, "min_ms": 150, "max_ms": 900},
        {"optional": True},
        {"hedge": {"after_ms": 40}},
        {"first_token_ms": 90},
        {"batch": {"window_ms": 20}},
        {},
    ]
    return {"name": name, "upstream": "u", **rng.choice(keys)}


@pytest.mark.parametrize("seed", range(30))
def test_any_plan_comes_out_with_no_warning_and_with_its_floors_or_a_word_on_them(tuned, seed):
    rng = Random(seed)
    draws = {name: around(rng.choice([3, 11, 60, 250, 700]), rng.choice([0.1, 0.6])) for name in "abc"}
    lines, has_unlinked = list(logs.runs(150, seed, **draws)), rng.random() < 0.5
    lines += [logs.call("rare", 99_000 + n, 30, f"rare{n}", 0) for n in range(rng.choice([0, 3]))]
    lines += [logs.call("a", 0, 2, "start-up", linked=False)] * has_unlinked
    stages = [*(any_stage(name, rng) for name in ("a", "b", "rare", "c")), {"name": "own"}]
    plan, figures = tuned(stages, lines, borrow=rng.random() < 0.5 and "max_ms" not in stages[0])
    for name in "abc":
        floor_ms = percentile([line["elapsed_ms"] for line in lines if line["stage"] == name], 0.95)
        assert budgets(plan)[name] >= floor_ms or f"{name} gets" in figures["notes"][0]


@pytest.mark.parametrize(("unlinked", "least_ms"), [(0, 11), (3, 40)])
def test_a_short_stage_keeps_its_time_beside_one_that_cannot_fit(tuned, unlinked, least_ms):
    lines = list(logs.runs(500, embed=lambda rng: 40 if rng.random() < 0.03 else 11, answer=around(900, 0.5)))
    lines += [logs.call("embed", n, 11, f"start-up{n}", 0, linked=False) for n in range(unlinked)]
    plan, figures = tuned(called("embed", "answer"), lines)
    assert budgets(plan)["embed"] >= least_ms and "cannot hold every stage: answer gets" in figures["notes"][0]


def test_an_enforced_plan_that_is_over_budget_is_tuned_and_a_rare_stage_gets_room(tuned):
    lines = [*logs.runs(200, a=around(50), b=around(300)), logs.call("rare", 0, 70, "once")]
    plan, _ = tuned([*called("a", "b", budget_ms=900), *called("rare")], lines, mode="enforce")
    assert budgets(plan)["rare"] == 140


@pytest.mark.parametrize("others", [called("x", "y", "z"), [{"name": "own", "budget_ms": 250}]])
def test_what_is_measured_comes_before_what_is_guessed_or_stale(tuned, others):
    plan, figures = tuned([*called("a", "b"), *others], logs.runs(500, a=around(50), b=around(700, 0.09)))
    assert budgets(plan)["b"] > 810 and figures["after"]["on_time"] >= 0.98


def test_pipelines_with_no_traffic_can_be_enforced_too(tuned):
    others = {
        "unmeasured": {"budget_ms": 100, "mode": "observe", "stages": called("a", "b")},
        "over": {"budget_ms": 100, "stages": [*called("a", budget_ms=10), *called("b", budget_ms=500, min_ms=400)]},
    }
    plan, _ = tuned(called("a"), logs.runs(100, a=around(50)), others)
    assert [[stage.budget_ms for stage in plan.pipelines[name].stages] for name in others] == [[None, None], [10, 80]]


@pytest.mark.parametrize(("took_ms", "outcome"), [(4000, "ok"), (900, "partial")])
def test_answers_that_outlast_the_budget_bring_advice_to_count_only_the_first_token(tuned, took_ms, outcome):
    answer = took_ms, {"tokens": 200, "first_token_ms": 100, "outcome": outcome}
    _, figures = tuned(called("a", "answer"), logs.runs(100, a=around(50), answer=lambda _: answer))
    assert list(figures["until_first_token"]) == ["answer"]


@pytest.mark.usefixtures("virtual_dates")
@pytest.mark.parametrize("generates", [False, True])
@pytest.mark.parametrize("spell", [range(400, 550, 8), range(400, 425)])
async def test_its_own_traffic_opens_no_breaker_although_the_slow_calls_come_together(tuned, generates, spell):
    async def upstream(seen):
        wait_ms = 600 if int(seen.header("x-budget-id")) in spell else 20
        await (Llm(wait_ms, 10, 5) if generates else answers(after=wait_ms))(seen)

    async def driven(plan):
        rig, path = Rig(plan, upstream), "/chat/s/v1/" + ("chat/completions" if generates else "embeddings")
        await poisson(10, 200, lambda number: rig.call(path, CHAT | {"stream": True}, run=number))
        return rig

    stages = [*called("s", fallback=[{"static": {"json": {}}}]), {"name": "own", "budget_ms": 800}]
    chat = {"budget_ms": 1000, "mode": "observe", "stages": stages}
    observed = await driven({"upstreams": {"u": {"kind": "openai", "urls": "u"}}, "pipelines": {"chat": chat}})
    plan, _ = tuned(stages, observed.log.of("call"))
    assert (await driven(plan)).metric("breaker_trips_total") == 0
