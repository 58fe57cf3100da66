"""Hedges for callers that have less time than the stage's budget."""

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.traffic import TWO, taking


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
