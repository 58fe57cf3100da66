"""With `finish`, a call goes at once to the model that can finish it."""

import asyncio
import math
from collections import Counter
from random import Random

import pytest

from gateway.lab.traffic import bursty_arrivals, open_loop
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import TWO, by_host, host, with_spare
from tests.support.upstreams import TOOLS, answers, hangs, unreachable
from tests.support.virtual_time import pause
from tests.support.writer import Writer, story

SPARE, APOLOGY = {"upstream": "spare"}, {"static": {"text": "Sorry."}}


async def warmed(spare=None, fallback=(SPARE, APOLOGY), **servers):
    """Two answers at once fit on the primary, and three do not."""
    plan = with_spare(one_stage("openai", 950, finish={}, fallback=list(fallback)))
    plan["upstreams"]["third"] = {"kind": "openai", "urls": ["http://third"]}
    rig = Rig(plan, by_host(**{"u": Writer(slowdown=0.5), "spare": spare or Writer(per_token=3)} | servers))
    for size in (1, 1, 1, 2, 2, 1, 2):
        assert {got.outcome for got in await burst(rig, size)} == {"ok"}
    return rig


async def burst(rig, size, **more):
    return await asyncio.gather(*(rig.call(GENERATE, story(48, **more)) for _ in range(size)))


def whole(results):
    return Counter(got.outcome for got in results if got.finishes == ["stop"] and got.outcome != "static")


@pytest.mark.parametrize("stream", [False, True])
async def test_the_primary_takes_what_it_can_finish_and_the_rest_goes_on_at_once(stream):
    rig = await warmed()
    await burst(rig, 4)
    results = await burst(rig, 6, stream=stream)
    assert whole(results) == {"ok": 2, "fallback": 4} and results[-1].took < 200
    assert results[-1].note == {"diverted": "spare"} and not results[0].note
    assert results[-1].header("x-budget-decisions").startswith("divert, fallback")
    assert rig.metric("decisions_total", action="divert") == 6 and whole(await burst(rig, 1)) == {"ok": 1}


async def test_a_call_that_would_fit_does_not_spoil_the_answers_under_way():
    rig = await warmed()
    hurried = asyncio.create_task(rig.call(GENERATE, story(48), left=600))
    await pause(40)
    assert whole(await burst(rig, 1)) == {"fallback": 1} and whole([await hurried]) == {"ok": 1}


async def test_a_late_run_leaves_even_an_idle_primary_which_still_gets_probes():
    rig, results = await warmed(), []
    for _ in range(20):
        results.append(await rig.call(GENERATE, story(48), left=300))
        await pause(200)
    assert results[0].outcome == "fallback" and Counter(got.outcome for got in results)["partial"] == 2


@pytest.mark.parametrize(
    ("settings", "more"),
    [
        ({"spare": Writer(per_token=40)}, {}),
        ({"fallback": [APOLOGY]}, {}),
        ({}, {"max_tokens": 10}),
        ({}, {"tools": TOOLS, "stream": True}),
    ],
    ids=["the fallback is no better", "no fallback upstream", "its own limit fits", "tools"],
)
async def test_other_calls_stay(settings, more):
    rig = await warmed(**settings)
    await burst(rig, 6, **more)
    before = len(rig.seen)
    await burst(rig, 4, **more)
    assert {host(seen) for seen in rig.seen[before:]} == {"u"}


async def test_a_call_goes_past_a_fallback_that_would_not_finish_either():
    rig = await warmed(Writer(per_token=40), [SPARE, {"upstream": "third"}], third=Writer(per_token=3))
    for _ in range(4):
        results = await burst(rig, 6)
    assert whole(results) == {"ok": 2, "fallback": 4} and results[-1].note == {"diverted": "third"}


@pytest.mark.parametrize("spare", [unreachable, answers(status=404)], ids=["is down", "refuses"])
async def test_calls_come_back_from_a_fallback_that_fails_and_then_stay(spare):
    rig = await warmed(spare)
    results = await burst(rig, 4) + await burst(rig, 4)
    assert {got.outcome for got in results} <= {"ok", "partial"} and rig.metric("decisions_total", action="divert") == 2


async def test_a_fallback_that_hangs_loses_few_calls():
    rig = await warmed(hangs)
    results = [got for _ in range(8) for got in await burst(rig, 6)]
    assert sum(got.outcome == "static" for got in results) <= 4  # those of the first burst


async def scene(rate, burstiness, slow_s=None, **stage):
    """Two replicas and a small model, as in the outcomes benchmark."""
    large = [Writer(140, 16, 0.12), Writer(140, 16, 0.12)]
    plan = one_stage("openai", 2700, upstream=TWO | {"max_concurrency": 16}, fallback=[SPARE], **stage)
    rig, rng = Rig(with_spare(plan), by_host(a=large[0], b=large[1], spare=Writer(50, 5, 0.12))), Random(1)

    def call(*_):
        for each in large:
            each.per_token = 64 if slow_s and slow_s[0] < asyncio.get_running_loop().time() - began < slow_s[1] else 16
        return rig.call(GENERATE, story(math.ceil(rng.lognormvariate(math.log(48), 0.6))))

    began = asyncio.get_running_loop().time()
    return whole(await open_loop(bursty_arrivals(rate, 60, burstiness, Random(1)), call))


@pytest.mark.parametrize("trouble", [(5, 0.1), (3, 1, (20, 40))], ids=["bursts", "brownout"])
async def test_more_answers_are_whole_and_the_primary_stays_busy(trouble):
    before, after = await scene(*trouble), await scene(*trouble, finish={})
    assert after.total() >= 1.04 * before.total() and after["ok"] >= 0.8 * before["ok"]


async def test_the_primary_gets_everything_at_low_load():
    assert (await scene(1, 1, finish={})).keys() == {"ok"}
