"""Hedges for callers that have less time than the stage's budget."""

from itertools import cycle

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.traffic import TWO, taking
from tests.support.upstreams import answers, hangs


async def measured(latencies_ms):
    """A stage that usually takes 40 ms and hedges after 100 ms. Its next attempts take `latencies_ms`."""
    draws = iter([*[40] * 100, *latencies_ms])
    plan = one_stage("http", 1000, upstream=TWO, idempotent=True, hedge={"after_ms": 100})
    rig = Rig(plan, taking(lambda: next(draws, 40)))
    for _ in range(100):
        await rig.call("/p/s/x")
    return rig


@pytest.mark.parametrize(("left", "hedges"), [(120, 1), (60, 0)])
async def test_a_hedge_goes_early_if_it_must_but_not_before_the_median(left, hedges):
    rig = await measured([500, 30])
    got = await rig.call("/p/s/x", left=left)
    assert (rig.metric("hedges_total"), got.status == 200) == (hedges, bool(hedges))


async def test_early_hedges_leave_credits_for_the_others():
    rig = await measured([])
    rig.upstream.handler = taking(lambda: 90)
    for _ in range(20):
        await rig.call("/p/s/x", left=120)
    draws = iter([500, 40] * 5)
    rig.upstream.handler = taking(lambda: next(draws))
    assert max([(await rig.call("/p/s/x")).took for _ in range(5)]) < 150


async def test_early_hedges_that_lose_do_not_stand_hedging_down():
    rig, draws = await measured([]), cycle([40, 40, 40, 90, 90])
    rig.upstream.handler = taking(lambda: next(draws))
    for _ in range(2000):
        await rig.call("/p/s/x", left=120)
    assert rig.metric("hedges_total") > 50 and rig.metric("hedging_stood_down") == 0


@pytest.mark.parametrize(("handler", "left"), [(answers(after=1, status=404), None), (hangs, 15)])
async def test_quick_errors_and_hurried_timeouts_do_not_shorten_the_delay(handler, left):
    rig = Rig(one_stage("http", 1000, upstream=TWO, idempotent=True, hedge={}), handler)
    for _ in range(50):
        await rig.call("/p/s/x", left=left)
    rig.upstream.handler = answers(after=40)
    got = await rig.call("/p/s/x")
    assert (got.status, len(rig.last_line["attempts"])) == (200, 1)
