"""What an edited plan changes, and what it keeps."""

import asyncio
import gc
import weakref

import pytest
from pytest import approx

from gateway.plan.schema.plan import Plan
from gateway.server.admin.status import describe
from gateway.server.reload import PlanState
from gateway.stack.stacks import Stacks
from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.traffic import TWO, by_host, hosts, poisson
from tests.support.upstreams import STREAM, Llm, Workers, answers, breaks
from tests.support.virtual_time import pause


async def test_a_running_call_ends_on_the_old_plan_even_if_its_pipeline_is_gone():
    rig = Rig(one_stage("http", 1000), answers(after=900))
    running = asyncio.create_task(rig.call("/p/s/x", run="r"))
    await pause(10)
    rig.follow(five_stages())
    assert (await running).status == 200 and (await rig.call("/p/s/x")).status == 404
    await pause(5000)
    assert len(rig.log.of("run")) == 1 and rig.metric("in_flight") == 0


async def test_a_run_keeps_its_clock():
    rig = Rig(five_stages(), answers())
    await rig.call("/chat/intent/x", run="r")
    await pause(1000)
    rig.follow(five_stages(budget_ms=9000))
    await rig.call("/chat/generation/x", run="r")
    assert rig.last_line["remaining_in_ms"] == approx(2000)


async def test_a_limit_holds_across_any_number_of_swaps_and_a_changed_one_applies():
    def plan(limit, budget_ms):
        return one_stage("http", budget_ms, upstream={"max_concurrency": limit})

    server = Workers(100, 300)
    rig = Rig(plan(4, 1000), server)
    traffic = asyncio.create_task(poisson(30, 10, lambda _: rig.call("/p/s/x")))
    for swap in range(50):
        await pause(100)
        rig.follow(plan(4, 1000 + swap))
    assert server.most_at_once == 4
    rig.follow(plan(8, 1000))
    await traffic
    assert server.most_at_once == 8 and rig.metric("pool_slots_in_use") == 0


async def test_an_automatic_limit_is_kept():
    rig = Rig(one_stage("http", 1000, upstream={"max_concurrency": "auto"}), Workers(32, 200))
    await poisson(60, 10, lambda _: rig.call("/p/s/x"))
    learned = rig.metric("pool_limit")
    rig.follow(one_stage("http", 900, upstream={"max_concurrency": "auto"}))
    assert rig.metric("pool_limit") == learned > 12
    rig.follow(one_stage("http", 900, upstream={"max_concurrency": "auto", "urls": "other"}))
    assert rig.metric("pool_limit") == 4


@pytest.mark.parametrize(("urls", "is_kept"), [(["http://u"], True), (["http://u", "http://v"], True), (["v"], False)])
async def test_a_pace_and_an_open_breaker_are_kept_while_it_is_the_same_service(urls, is_kept):
    handler = Llm(length=20)
    rig = Rig(one_stage("openai", 1000), lambda seen: handler(seen))
    await rig.call(GENERATE, STREAM)
    handler = breaks
    for _ in range(25):
        await rig.call(GENERATE, STREAM)
    rig.follow(one_stage("openai", 2000, upstream={"urls": urls, "headers": {"authorization": "new"}}))
    upstreams = rig.stacks.upstreams
    assert (
        rig.metric("breaker_open")
        == bool(rig.stacks.paces[upstreams.replica_sets["u"].members.replicas[0]].by_model)
        == is_kept
    )


async def test_a_slow_replica_is_still_avoided():
    rig = Rig(one_stage("http", 1000, upstream=TWO), by_host(a=answers(after=500), b=answers(after=10)))
    await poisson(20, 2, lambda _: rig.call("/p/s/x"))
    rig.follow(one_stage("http", 900, upstream=TWO))
    del rig.seen[:]
    await poisson(20, 2, lambda _: rig.call("/p/s/x"))
    assert set(hosts(rig.seen)) == {"b"}


@pytest.mark.parametrize(("edit", "outcome"), [({"retry": {}}, "cached"), ({"model": "other"}, "ok")])
async def test_stored_answers_are_kept_unless_another_model_would_give_them(edit, outcome):
    rig, embed = Rig(one_stage("openai", 1000, cache={"ttl_s": 60}), answers()), "/p/s/v1/embeddings"
    await rig.call(embed, {"model": "m", "input": "a"})
    rig.follow(one_stage("openai", 900, cache={"ttl_s": 60}, **edit))
    assert (await rig.call(embed, {"model": "m", "input": "a"})).outcome == outcome


async def test_a_changed_budget_moves_the_edge_and_loses_no_count():
    def within(edge):
        return rig.metric("stage_duration_seconds_bucket", le=edge)

    rig = Rig(one_stage("http", 120), answers(after=90))
    await rig.call("/p/s/x")
    for budget_ms in (130, 140):
        rig.follow(one_stage("http", budget_ms))
        await rig.call("/p/s/x")
    assert [within(edge) for edge in ("0.075", "0.1", "0.12", "0.13", "0.14", "+Inf")] == [0, 3, 0, 0, 3, 3]
    assert (rig.metric("stage_duration_seconds_count"), rig.metric("stage_duration_seconds_sum")) == (3, approx(0.27))
    assert rig.metric("stage_budget_seconds") == 0.14
    rig.upstream.handler = answers(after=130)
    await rig.call("/p/s/x")
    for budget_ms in (120, 140):
        rig.follow(one_stage("http", budget_ms))
    assert within("0.14") == 4


async def test_an_old_plan_is_let_go():
    rig = Rig(one_stage("http", 100, upstream={"max_concurrency": 2}, hedge={}), answers())
    await rig.call("/p/s/x", run="r")
    old = weakref.ref(rig.stacks), weakref.ref(rig.stacks.upstreams)
    rig.follow(one_stage("http", 200, upstream={"max_concurrency": 2}))
    gc.collect()
    assert [each() for each in old] == [None, None]


async def test_building_the_next_stacks_changes_nothing_until_they_are_committed():
    def state():
        return describe(rig.stacks, plan_state), rig.metric("pool_limit")

    rig = Rig(one_stage("http", 1000, upstream={"max_concurrency": 2}, hedge={}), answers(after=400))
    plan_state = PlanState()
    before = state()
    edited = one_stage("http", 100, upstream={"max_concurrency": 9, "urls": ["http://u", "http://v"]}, hedge={})
    Stacks(Plan.model_validate(edited), rig.stacks.dependencies, None, rig.stacks)
    assert state() == before
    got = await rig.call("/p/s/x", method="GET", run="r")
    assert (got.status, rig.last_line["allowance_ms"], len(rig.seen)) == (200, 1000, 1)
    rig.follow(edited)
    assert rig.metric("pool_limit") == 9 and len(state()[0]["upstreams"]["u"]["replicas"]) == 2
