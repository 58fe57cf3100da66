"""With `borrow`, a run that would have fitted its budget is not degraded."""

import pytest
from pytest import approx

from tests.support.rig import Rig
from tests.support.traffic import by_host, poisson
from tests.support.upstreams import TOOLS, Llm, answers, hangs

CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"
ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def three_stages(total_ms, search, answer, check, **pipeline):
    """Each stage is given as its budget, or as its keys with an optional `kind` of upstream."""
    upstreams, stages = {}, []
    for name, given in {"search": search, "answer": answer, "check": check}.items():
        keys = dict(given) if isinstance(given, dict) else {"budget_ms": given}
        upstreams[name] = {
            "kind": keys.pop("kind", "openai" if name == "answer" else "http"),
            "urls": [f"http://{name}"],
        }
        stages.append({"name": name, "upstream": name, **keys})
    return {"upstreams": upstreams, "pipelines": {"p": {"budget_ms": total_ms, "stages": stages, **pipeline}}}


def servers(search=0, length=24, check=0):
    return by_host(search=answers(after=search), answer=Llm(length=length), check=answers(after=check))


async def run(rig, name):
    steps = [("/p/search/x", {}), (f"/p/answer{CHAT}", ASK), ("/p/check/x", {})]
    return [await rig.call(path, body, run=name) for path, body in steps]


def outcomes(replies):
    return [each.outcome for each in replies]


def allowances(rig):
    return [line["allowance_ms"] for line in rig.log.of("call")[-3:]]


@pytest.mark.parametrize(
    ("borrow", "answer", "allowance"),
    [(True, 600, 1800), (False, 600, 600), (True, {"budget_ms": 600, "max_ms": 800}, 800)],
)
async def test_generation_gets_what_earlier_stages_saved_unless_the_plan_has_a_ceiling(borrow, answer, allowance):
    rig = Rig(three_stages(2000, 1200, answer, 200, borrow=borrow), servers(length=130))
    replies = await run(rig, "a")
    assert allowances(rig)[1] == approx(allowance)
    assert outcomes(replies) == ["ok", "ok" if allowance > 1400 else "partial", "ok"]


ROOMY = {"budget_ms": 1700, "min_ms": 300}


async def test_a_stage_that_fails_closed_waits_while_the_run_can_still_be_saved():
    rig = Rig(three_stages(2000, 20, ROOMY, 200, borrow=True), servers(search=900))
    assert outcomes(await run(rig, "a")) == ["ok"] * 3 and allowances(rig)[0] == 1500


@pytest.mark.parametrize(
    ("keys", "route", "allowance"),
    [
        ({"max_ms": 400}, "/x", 400),
        ({"fallback": "skip"}, "/x", 100),
        ({"optional": True}, "/x", 100),
        ({"kind": "openai"}, EMBED, 1500),
        ({"kind": "openai"}, CHAT, 100),
        ({"kind": "openai", "partial": False}, CHAT, 1500),
        ({"kind": "openai", "until": "first_token"}, CHAT, 1500),
        ({"kind": "triton"}, "/v2/models/m/infer", 1500),
        ({"kind": "triton"}, "/v2/models/m/generate", 100),
    ],
)
async def test_only_a_call_with_no_other_way_out_takes_from_later_budgets(keys, route, allowance):
    rig = Rig(three_stages(2000, {"budget_ms": 20, **keys}, ROOMY, 200, borrow=True), hangs)
    await rig.call(f"/p/search{route}", ASK, run="a")
    assert rig.last_line["allowance_ms"] == allowance


async def test_a_search_that_can_do_without_a_shard_does_not_wait_for_it():
    plan = three_stages(2000, {"budget_ms": 20, "idempotent": True}, ROOMY, 200, borrow=True)
    shards = [{"urls": [f"http://{name}"]} for name in "ab"]
    plan["upstreams"]["search"] = {"kind": "qdrant", "shards": shards, "min_shards": 1}
    rig = Rig(plan, hangs)
    await rig.call("/p/search/collections/c/points/query", {"query": [1]}, run="a")
    assert rig.last_line["allowance_ms"] == 100


async def test_an_unlinked_call_still_gets_its_budget():
    rig = Rig(three_stages(2000, 20, ROOMY, 200, borrow=True), hangs)
    assert (await rig.call("/p/search/x")).took == approx(20, abs=2)


@pytest.mark.parametrize(("search_ms", "is_open"), [(150, False), (5000, True)])
async def test_the_breaker_lets_a_stage_borrow_but_not_time_out(search_ms, is_open):
    search = {"budget_ms": 100, "fallback": "skip"}
    rig = Rig(three_stages(2000, search, 1000, 200, borrow=True), servers(search=search_ms))
    await poisson(10, 30, lambda number: rig.call("/p/search/x", run=f"r{number}"))
    assert bool(rig.metric("breaker_trips_total")) == is_open


@pytest.mark.parametrize(("search_ms", "is_at_risk"), [(400, False), (2000, True)])
async def test_budget_use_allows_for_borrowing_but_shows_a_slowdown(search_ms, is_at_risk):
    rig = Rig(three_stages(3000, 100, 600, 200, borrow=True), servers(search=search_ms, length=60))
    assert outcomes(await run(rig, "a")) == ["ok"] * 3
    within = [
        rig.metric("stage_budget_utilization_ratio_bucket", stage=name, le="0.85") for name in ("search", "answer")
    ]
    assert within == [not is_at_risk, 1]
    assert [rig.metric("stage_fills_allowance", stage=name) for name in ("search", "answer")] == [0, 1]
    assert rig.log.of("call")[0].items() >= {"stage_budget_ms": 100, "usable_ms": 2200}.items()


@pytest.mark.parametrize("more", [{"tools": TOOLS}, {"response_format": {"type": "json_object"}}, {}])
async def test_a_generation_waits_only_if_it_cannot_be_cut(more):
    rig = Rig(three_stages(3000, 10, 1000, {"budget_ms": 1500, "min_ms": 100}, borrow=True), servers(length=180))
    got = await rig.call(f"/p/answer{CHAT}", ASK | more, run="a")
    assert (got.outcome, allowances(rig)) == (("ok", [2900]) if more else ("partial", [1500]))
