"""A gateway that is short of CPU. Under virtual time, work is a jump of the clock."""

import asyncio
from collections import Counter

import pytest

from gateway.core import now
from gateway.forecast.loop_lag import TICK_S
from gateway.telemetry.loop_lag import watch_loop_lag
from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.upstreams import CHAT, Llm, answers, hangs
from tests.support.virtual_time import block, pause


async def strained(rig, stall_ms, *, is_own=True):
    """Until it is cancelled, every turn of the loop takes so long; or it is stopped for so long, time and again."""
    cpu_time = now if is_own else lambda: 0
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch_loop_lag(rig.recorder.metrics.loop_lag, rig.proxy.loop_lag, cpu_time))
        while stall_ms:
            await pause(0 if is_own else 10)
            block(stall_ms)


def overload(rig, seconds, lag_s=0.2):
    for _ in range(round(seconds / (TICK_S + lag_s)) + 1):
        rig.proxy.loop_lag.saw_tick(now(), lag_s)


async def errors_of(rig, path, count, **options):
    await asyncio.gather(*(rig.call(path, **options) for _ in range(count)))
    return Counter(line.get("error") for line in rig.log.of("call")[-count:])


async def test_it_sheds_while_it_lags_and_stops_once_it_has_caught_up():
    rig = Rig(one_stage("http", 200), answers())
    lagging = asyncio.create_task(strained(rig, 30))
    await pause(3000)
    got = await asyncio.gather(*(rig.call("/p/s/x") for _ in range(100)))
    shed = [each for each in got if each.outcome == "shed"]
    assert 85 < len(shed) < 100 and "short of CPU" in shed[0].json["detail"] and shed[0].header("retry-after")
    assert rig.metric("decisions_total", action="saturated") == len(shed)

    lagging.cancel()
    watching = asyncio.create_task(strained(rig, 0))
    await pause(4500)
    assert await errors_of(rig, "/p/s/x", 100) == {None: 100}
    watching.cancel()


async def test_pauses_between_which_it_catches_up_shed_nothing():
    rig = Rig(one_stage("http", 200), answers())
    lagging = asyncio.create_task(strained(rig, 90, is_own=False))
    await pause(5000)
    assert await errors_of(rig, "/p/s/x", 100) == {None: 100}
    lagging.cancel()


async def test_one_long_stall_sheds_nothing():
    rig = Rig(one_stage("http", 200), answers())
    watching = asyncio.create_task(strained(rig, 0))
    await pause(100)
    block(10_000)
    await pause(1)
    assert await errors_of(rig, "/p/s/x", 100) == {None: 100}
    watching.cancel()


async def test_low_priority_goes_first_and_runs_under_way_last():
    rig = Rig(five_stages(), answers())
    overload(rig, 0.9)
    low = await errors_of(rig, "/chat/intent/x", 500, headers={"x-budget-priority": "low"})
    normal = await errors_of(rig, "/chat/intent/x", 500)
    under_way = await errors_of(rig, "/chat/safety/x", 100, run="r")
    assert low["gateway_saturated"] == pytest.approx(400, abs=40)
    assert normal["gateway_saturated"] == pytest.approx(200, abs=40)
    assert under_way == {None: 100}


async def test_observe_mode_sheds_nothing():
    rig = Rig(five_stages(mode="observe"), answers())
    overload(rig, 3)
    assert await errors_of(rig, "/chat/intent/x", 50) == {None: 50}


async def meets_a_busy_gateway(seen):
    block(80)
    await answers(after=20)(seen)


@pytest.mark.parametrize(("handler", "is_blamed"), [(meets_a_busy_gateway, False), (hangs, True)])
async def test_timeouts_are_held_against_an_upstream_only_if_the_gateway_kept_up(handler, is_blamed):
    plan = one_stage("http", 50, breaker={"min_calls": 5, "window_s": 1}, upstream={"urls": ["http://a", "http://b"]})
    rig = Rig(plan, handler)
    lagging = asyncio.create_task(strained(rig, 0))
    for _ in range(60):
        await pause(200)
        await rig.call("/p/s/x")
    lagging.cancel()
    assert rig.metric("calls_total", outcome="timeout") >= 50
    assert bool(rig.metric("breaker_trips_total")) == is_blamed
    assert bool(rig.metric("decisions_total", action="own_lag")) != is_blamed
    assert is_blamed or not rig.metric("replica_ejections_total")


async def test_only_a_call_whose_own_budget_is_at_risk_is_shed():
    plan = one_stage("http", 10_000)
    plan["pipelines"]["short"] = one_stage("http", 100)["pipelines"]["p"]
    rig = Rig(plan, answers())
    overload(rig, 3)
    assert await errors_of(rig, "/p/s/x", 100) == {None: 100}
    assert (await errors_of(rig, "/short/s/x", 100))["gateway_saturated"] > 85


@pytest.mark.parametrize(
    ("stage", "left", "stalls", "allowance_ms"),
    [
        ("generation", 2400, 1, 2130),  # one stall foretells nothing
        ("generation", 2400, 2, 2400 - 3 * 100 - 120),
        ("intent", 3000, 2, 80 + 100),
        ("generation", None, 2, 2000),
    ],
)
async def test_lag_is_kept_back_for_later_stages_and_is_not_an_upstreams_time(stage, left, stalls, allowance_ms):
    rig = Rig(five_stages(), answers())
    for _ in range(stalls):
        rig.proxy.loop_lag.saw_idle()
        rig.proxy.loop_lag.saw_tick(now(), 0.1)
    await rig.call(f"/chat/{stage}/x", left=left)
    assert rig.last_line["allowance_ms"] == pytest.approx(allowance_ms)


@pytest.mark.parametrize("stage", [{}, {"batch": {}}, {"cache": {}}, {"fallback": [{"static": {"json": {}}}]}])
async def test_an_answer_that_came_during_a_pause_is_read_before_it_is_timed_out(stage):
    async def handler(seen):
        block(900)
        await answers(after=1)(seen)  # the loop looks at its timers before its sockets

    got = await Rig(one_stage("openai", 500, **stage), handler).call("/p/s/v1/embeddings", {"input": "a"})
    assert got.outcome == "ok"


async def test_it_gives_up_hedges_and_streaming_for_a_caller_before_it_refuses_anything():
    rig = Rig(one_stage("openai", 3000, hedge={"after_ms": 20}), Llm(length=50))
    overload(rig, 0.4)
    for streams in (True, False):  # the first must still be streamed, to learn the pace for a cap
        got = await rig.call(GENERATE, CHAT)
        assert (got.outcome, got.words, "stream" in rig.seen[-1].json) == ("ok", 50, streams)
    assert len(rig.seen) == 2 and got.header("x-budget-decisions") == "save_cpu, cap"


async def test_long_stalls_leave_a_stage_most_of_the_time_that_is_left():
    rig = Rig(five_stages(), answers())
    for _ in range(2):
        rig.proxy.loop_lag.saw_idle()
        rig.proxy.loop_lag.saw_tick(now(), 0.8)
    await rig.call("/chat/generation/x", left=2400)
    assert rig.last_line["allowance_ms"] > 2400 / 2
