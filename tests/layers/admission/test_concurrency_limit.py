import asyncio
from random import Random

import pytest
from pytest import approx

from gateway.core import now
from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.traffic import TWO, by_host, hosts, poisson, taking, with_spare
from tests.support.upstreams import CHAT, STREAM, TOOLS, Llm, Workers, answers, breaks, hangs, streams, words
from tests.support.virtual_time import pause

INFER = "/p/s/v2/models/m/infer"


def limited(limit, server, budget_ms=1000, kind="http", **stage):
    plan = one_stage(kind, budget_ms, upstream={"pool": "gpu", **stage.pop("upstream", {})}, **stage)
    return Rig(plan | {"pools": {"gpu": limit if isinstance(limit, dict) else {"max_concurrency": limit}}}, server)


async def call_at(rig, ms, path="/p/s/x", body=b"", priority=None, **more):
    await pause(ms)
    return await rig.call(path, body, headers={"x-budget-priority": priority}, **more)


async def warm(rig, path="/p/s/x", body=b""):
    for _ in range(10):
        await rig.call(path, body)


def is_empty(rig):
    return rig.metric("pool_slots_in_use") == rig.metric("pool_queued") == 0


async def test_a_wait_is_charged_to_the_budget_and_shown_apart():
    rig = limited(1, answers(after=100))
    _, second = await asyncio.gather(call_at(rig, 0), call_at(rig, 10))
    assert second.header("server-timing") == "queue;dur=90, upstream;dur=100.0, gateway;dur=0.0"
    assert (rig.last_line["queue_ms"], rig.last_line["elapsed_ms"], rig.last_line["priority"]) == (90, 190, "normal")
    assert rig.seen[1].told_ms == approx(906) and rig.metric("queue_wait_seconds_sum") == approx(0.09)


async def test_priority_goes_first_and_a_header_can_only_lower_it():
    rig = limited(1, answers(after=20))
    await asyncio.gather(
        *(
            call_at(rig, at, f"/p/s/{at}", priority=word)
            for at, word in enumerate([None, " LOW", None, "high", "high, low"])
        )
    )
    assert [seen.url[-1] for seen in rig.seen] == list("02314")
    refused = await call_at(rig, 0, priority="urgent")
    assert (refused.status, refused.json["code"]) == (400, "invalid_priority")


async def test_with_nothing_to_act_on_the_header_only_passes():
    rig = Rig(one_stage("http", 100), answers())
    assert (await call_at(rig, 0, priority="urgent")).status == 200 and "priority" not in rig.last_line


async def test_a_run_under_way_goes_before_a_new_one():
    plan = five_stages()
    plan["upstreams"]["u"]["max_concurrency"] = 1
    rig = Rig(plan, answers(after=10))
    order = ["intent", "intent", "retrieval", "safety"]
    await asyncio.gather(*(call_at(rig, at, f"/chat/{stage}/{stage}") for at, stage in enumerate(order)))
    assert [seen.url.split("/")[-1] for seen in rig.seen] == ["intent", "safety", "retrieval", "intent"]


async def test_a_call_that_can_no_longer_finish_is_shed_and_never_sent():
    rig = limited(1, answers(after=100), 250)
    await warm(rig)
    results = await asyncio.gather(*(call_at(rig, 0) for _ in range(8)))
    assert [(got.outcome, round(got.took)) for got in results] == [
        *[("ok", 100), ("shed", 146), ("shed", 146), ("ok", 200)],
        *[("shed", 0)] * 4,
    ]
    assert len(rig.seen) == 12 and is_empty(rig) and rig.metric("queue_wait_seconds_count") == 18
    shed = results[-1]
    assert (shed.status, shed.header("retry-after"), shed.header("x-should-retry")) == (503, "1", "false")
    assert "gpu is overloaded, with 1 of 1 slots in use and 3 waiting" in shed.json["detail"]


async def test_with_a_free_slot_a_call_is_sent_however_little_time_it_has():
    rig = limited(1, answers(after=100))
    await warm(rig)
    assert (await rig.call("/p/s/x", left=20)).outcome == "timeout" and len(rig.seen) == 11


async def test_in_an_overload_a_hopeless_call_does_not_take_a_free_slot():
    server = Workers(4, 100)
    rig = limited(4, server, 250, "triton")
    await warm(rig, INFER, {})
    hopeful, _ = await asyncio.gather(
        poisson(20, 20, lambda _: rig.call(INFER, {})), poisson(90, 20, lambda _: rig.call(INFER, {}, left=30), seed=2)
    )
    assert sum(got.status == 200 for got in hopeful) >= 0.97 * 400 and len(server.spent) < 0.4 * 1800


async def test_an_automatic_limit_grows_beside_its_reserve():
    rig = limited({"max_concurrency": "auto", "reserve": 6}, Workers(32, 200))
    results = await poisson(50, 20, lambda _: rig.call("/p/s/x"))
    assert {got.status for got in results[500:]} == {200}


async def test_a_stream_from_a_fallback_shows_how_long_its_slot_is_held():
    plan = with_spare(one_stage("openai", 1000, breaker=False, fallback=[{"upstream": "spare"}]), max_concurrency=1)
    rig = Rig(plan, by_host(u=answers(status=500), spare=Llm(ttft=10, length=40)))
    await warm(rig, GENERATE, STREAM)
    results = await asyncio.gather(*(call_at(rig, 0, GENERATE, STREAM) for _ in range(8)))
    assert results[-1].status == 500 and results[-1].took == 0


async def test_a_full_queue_gives_up_its_lowest_priority():
    rig = limited({"max_concurrency": 1, "max_queue": 2}, answers(after=20))
    results = await asyncio.gather(
        *(call_at(rig, at, priority=word) for at, word in enumerate([None, "low", None, None, None]))
    )
    assert [got.outcome for got in results] == ["ok", "shed", "ok", "ok", "shed"]
    assert results[1].json["code"] == "queue_full" and results[1].took == approx(2)


async def test_reserved_slots_are_only_for_high_priority():
    rig = limited({"max_concurrency": 3, "reserve": 1}, answers(after=100), priority="high")
    results = await asyncio.gather(*(call_at(rig, at, priority="normal" if at < 3 else None) for at in range(4)))
    assert [round(got.took) for got in results] == [100, 100, 198, 100]


@pytest.mark.parametrize("leave_after", [50, 99.999999, 100, 100.000001])
async def test_a_waiter_that_leaves_even_as_it_is_given_a_slot_passes_it_on(leave_after):
    rig = limited(1, answers(after=100))
    *_, last = await asyncio.gather(call_at(rig, 0), call_at(rig, 0, leave_after=leave_after), call_at(rig, 1))
    assert (last.outcome, last.took) == ("ok", approx(199, abs=0.01)) and is_empty(rig)


async def test_a_stream_holds_its_slot_to_its_end_and_is_capped_after_its_wait():
    rig = limited(1, Llm(ttft=10, length=31), kind="openai", tokens={"ms_per_token": 10, "ttft_ms": 10})
    await asyncio.gather(*(call_at(rig, 0, GENERATE, STREAM) for _ in range(2)))
    assert (rig.seen[1].at - rig.seen[0].at) == approx(0.31) and is_empty(rig)
    assert rig.seen[1].json["max_tokens"] < 0.85 * rig.seen[0].json["max_tokens"]


async def test_a_shed_call_falls_back_and_an_overload_is_diverted_at_once():
    plan = one_stage("http", 1000, upstream={"max_concurrency": 2}, idempotent=True, fallback=[{"upstream": "spare"}])
    rig = Rig(with_spare(plan), by_host(u=Workers(2, 100), spare=answers(after=10)))
    results = (await poisson(60, 10, lambda _: rig.call("/p/s/x")))[200:]
    assert {got.outcome for got in results} == {"ok", "fallback"} and hosts(rig.seen)["u"] >= 190
    assert max(got.took for got in results) < 400


async def test_queue_time_is_not_held_against_the_upstream():
    rig = limited(1, Workers(1, 50), 100, max_ms=400, pipeline={"budget_ms": 400})
    results = await poisson(25, 30, lambda number: rig.call("/p/s/x", run=number))
    assert sum(got.took > 100 and got.status == 200 for got in results) > 100
    assert rig.metric("breaker_trips_total") == 0


async def test_an_upstream_that_hangs_still_opens_its_breaker():
    rig = limited(4, hangs, 100)
    await poisson(10, 5, lambda _: rig.call("/p/s/x"))
    assert rig.metric("breaker_trips_total") == 1


@pytest.mark.parametrize(("slots", "copies"), [(1, 0), (2, 1)])
async def test_a_hedge_needs_a_free_slot_and_gives_it_back(slots, copies):
    rig = limited(
        slots,
        by_host(a=answers(after=200), b=answers(after=200)),
        idempotent=True,
        hedge={"after_ms": 20},
        upstream=TWO,
    )
    call = asyncio.create_task(rig.call("/p/s/x"))
    await pause(50)
    assert rig.metric("pool_slots_in_use") == len(rig.seen) == 1 + copies
    await call
    await pause(1)
    assert is_empty(rig) and rig.metric("decisions_total", action="no_hedge") == 1 - copies


@pytest.mark.parametrize(("kind", "sent_after_ms"), [("triton", 100), ("http", 10)])
async def test_work_that_a_server_goes_on_with_keeps_its_slot(kind, sent_after_ms):
    rig = limited(1, answers(after=100), kind=kind)
    await warm(rig, INFER, {})
    await asyncio.gather(call_at(rig, 0, INFER, {}, leave_after=10), call_at(rig, 1, INFER, {}))
    assert (rig.seen[-1].at - rig.seen[-2].at) * 1000 == approx(sent_after_ms) and is_empty(rig)


async def test_a_triton_that_is_too_slow_for_every_call_is_not_buried():
    server = Workers(2, 1000)
    rig = limited(2, server, 200, "triton", breaker=False)
    await poisson(30, 20, lambda _: rig.call(INFER, {}))
    assert server.most_at_once <= 12
    await pause(10_000)
    assert is_empty(rig)


def shared_gpu(preempt=True, slots=1, guard=None, **generation):
    plan = one_stage("openai", 2000, upstream={"pool": "gpu"}, **{"priority": "low", **generation})
    plan["upstreams"]["guard"] = {"kind": "http", "urls": ["http://guard"], "pool": "gpu"}
    stage = {"name": "s", "upstream": "guard", "budget_ms": 200, "priority": "high"}
    plan["pipelines"]["urgent"] = {"budget_ms": 200, "stages": [stage]}
    plan["pools"] = {"gpu": {"max_concurrency": slots, "preempt": preempt}}
    return Rig(plan, by_host(u=Llm(ttft=100, length=100), guard=guard or answers(after=20)))


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_preempted_generation_ends_validly_and_says_why(body):
    rig = shared_gpu()
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, body), call_at(rig, 305, "/urgent/s/x"))
    assert (urgent.outcome, urgent.took, long.words, long.finishes) == ("ok", approx(20), 21, ["length"])
    assert b'"cut":"preempted"' in long.body and rig.seen[0].aborted_at and is_empty(rig)
    line = rig.log.of("call")[0]
    assert (line["outcome"], [each["action"] for each in line["decisions"]]) == ("partial", ["preempted", "cut"])


async def test_preemption_waits_for_the_last_moment_and_is_not_needed_if_a_slot_comes_free():
    rig = shared_gpu()
    await warm(rig, "/urgent/s/x")
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, CHAT), call_at(rig, 300, "/urgent/s/x"))
    assert (long.outcome, urgent.outcome, urgent.took) == ("partial", "ok", approx(189))
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, CHAT), call_at(rig, 1000, "/urgent/s/x"))
    assert (long.outcome, urgent.outcome) == ("ok", "ok")


async def test_preemption_leaves_time_for_a_call_that_is_slower_than_most():
    rng = Random(1)
    rig = shared_gpu(slots=3, guard=taking(lambda: 25 * rng.lognormvariate(0, 0.5)))
    _, urgent = await asyncio.gather(
        poisson(3, 150, lambda _: rig.call(GENERATE, CHAT)), poisson(2, 150, lambda _: rig.call("/urgent/s/x"), seed=2)
    )
    assert {got.outcome for got in urgent} == {"ok"}


async def test_a_slot_taken_by_force_is_kept_for_a_while_and_then_given_back():
    rig = shared_gpu(slots=8, guard=answers(after=10))
    long, _ = await asyncio.gather(
        poisson(8, 20, lambda _: rig.call(GENERATE, CHAT)), poisson(20, 20, lambda _: rig.call("/urgent/s/x"), seed=2)
    )
    assert 0 < sum(b"preempted" in got.body for got in long) <= 12
    await pause(10_000)
    assert {round(got.took) for got in await asyncio.gather(*(rig.call(GENERATE, CHAT) for _ in range(8)))} == {1090}


async def test_a_generation_is_preempted_only_once_it_has_something_to_say():
    rig = shared_gpu(tokens={"min": 5})
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, CHAT), call_at(rig, 21, "/urgent/s/x"))
    assert (long.outcome, long.words, urgent.outcome) == ("partial", 5, "ok")


@pytest.mark.parametrize(
    ("settings", "body"),
    [
        ({}, CHAT | {"response_format": {"type": "json_object"}}),
        ({}, STREAM | {"tools": TOOLS}),
        ({}, CHAT | {"logprobs": True}),
        ({"partial": False}, STREAM),
        ({"priority": "high"}, STREAM),
        ({"preempt": False}, STREAM),
    ],
)
async def test_what_cannot_be_cut_or_is_no_less_important_is_not_preempted(settings, body):
    rig = shared_gpu(**settings)
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, body), call_at(rig, 300, "/urgent/s/x"))
    assert (long.words, long.finishes, urgent.outcome) == (100, ["stop"], "shed") and urgent.took <= 200


@pytest.mark.parametrize(
    ("generation", "is_refused"),
    [
        ({}, True),
        ({"fallback": [{"static": {"text": "Sorry."}}]}, True),
        ({"fallback": [{"static": {"json": {}}}]}, False),
        ({"fallback": [{"upstream": "u"}]}, False),
        ({"optional": True}, False),
    ],
)
async def test_admission_refuses_new_runs_only_for_a_stage_that_they_cannot_do_without(generation, is_refused):
    plan = five_stages()
    plan["upstreams"]["llm"] = {"kind": "http", "urls": ["http://llm"], "max_concurrency": 1}
    stages = plan["pipelines"]["chat"]["stages"]
    stages[0] |= {"fallback": ["skip"]}
    stages[2] |= {"upstream": "llm", **generation}
    rig = Rig(plan, by_host(u=answers(), llm=answers(after=500)))
    await warm(rig, "/chat/generation/x")
    await rig.call("/chat/intent/x", run="inside")
    flood = asyncio.gather(*(call_at(rig, 0, "/chat/generation/x") for _ in range(8)))
    new, inside = [await call_at(rig, 10, "/chat/intent/x", run=run) for run in ("new", "inside")]
    await flood
    assert (new.status, inside.status) == (503 if is_refused else 200, 200)
    assert not is_refused or (new.json["code"], new.header("retry-after")) == ("later_stage_overloaded", "1")


@pytest.mark.parametrize("usual_share", [0, 0.15])
async def test_runs_are_admitted_again_after_a_burst_although_few_runs_need_the_stage(usual_share):
    """The stage can serve 8 of the 20 runs a second."""
    plan, rng = five_stages(), Random(1)
    plan["upstreams"]["llm"] = {"kind": "http", "urls": ["http://llm"], "max_concurrency": 4}
    plan["pipelines"]["chat"]["stages"][2] |= {"upstream": "llm", "budget_ms": 1000, "max_ms": 1000}
    rig = Rig(plan, by_host(u=answers(after=20), llm=Workers(4, 500)))

    async def run(number):
        got = await rig.call("/chat/intent/x", run=number)
        if got.status == 200 and rng.random() < (1 if number < 200 else usual_share):
            got = await rig.call("/chat/generation/x", run=number)
        return got.status == 200

    results = await poisson(20, 70, run)
    assert sum(results[:200]) < 120 and sum(results[800:]) >= 0.97 * 600


async def test_a_generation_that_is_being_tried_again_is_not_preempted_through_its_first_try():
    tries = iter([streams(*words("a", " b", " c"), then=breaks), Llm(ttft=300, length=5)])
    rig = shared_gpu(retry={})
    rig.upstream.handler = lambda seen: (next(tries) if "chat" in seen.url else answers(after=20))(seen)
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, CHAT), call_at(rig, 100, "/urgent/s/x"))
    assert (long.outcome, urgent.outcome, len(rig.seen)) == ("ok", "shed", 2) and is_empty(rig)


async def test_after_a_stall_no_call_starves_behind_a_queue_that_is_short():
    began_at = now()

    def work_ms():
        return 3000 if now() - began_at < 0.01 else 100

    async def caller():
        while now() - began_at < 30:
            results.append(await rig.call("/p/s/x"))

    rig, results = Rig(one_stage("http", 20_000, upstream={"max_concurrency": 2}), taking(work_ms)), []
    await asyncio.gather(*(caller() for _ in range(10)))
    assert {got.status for got in results} == {200} and max(got.took for got in results) < 5000


async def test_preemption_comes_before_a_call_would_give_up_although_its_answers_are_short():
    plan = one_stage("openai", 2000, upstream={"pool": "gpu"}, priority="low")
    plan["pools"] = {"gpu": {"max_concurrency": 1, "preempt": True}}
    stage = {"name": "s", "upstream": "u", "budget_ms": 400, "priority": "high", "tokens": {"min": 20}}
    plan["pipelines"]["urgent"] = {"budget_ms": 400, "stages": [stage]}
    rig, short = Rig(plan, Llm(length=150)), ("/urgent/s/v1/chat/completions", CHAT | {"max_tokens": 6})
    await warm(rig, *short)
    long, urgent = await asyncio.gather(call_at(rig, 0, GENERATE, CHAT), call_at(rig, 300, *short))
    assert (long.outcome, urgent.status) == ("partial", 200)


async def test_an_automatic_limit_grows_for_answers_that_are_seen_only_whole():
    rig = limited("auto", Llm(length=20), 2000, "openai")
    results = await poisson(40, 20, lambda _: rig.call(GENERATE, CHAT | {"logprobs": True}))
    assert {got.outcome for got in results[-200:]} == {"ok"}
