"""What a breaker does with an upstream that has recovered, in part or for a while."""

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.traffic import poisson
from tests.support.upstreams import answers, hangs


async def traffic(rig, handler, seconds):
    rig.upstream.handler = handler
    return await poisson(10, seconds, lambda _: rig.call("/p/s/x"))


@pytest.mark.parametrize(("handler", "outcome"), [(answers(after=100), "ok"), (hangs, "timeout")])
async def test_calls_are_no_longer_refused_once_errors_have_turned_into_slowness(handler, outcome):
    rig = Rig(one_stage("http", 150, breaker={"slow_ms": 50}), None)
    await traffic(rig, answers(status=500), 2)
    assert (await traffic(rig, handler, 8))[-1].outcome == outcome


async def test_a_healthy_spell_resets_the_backoff():
    rig = Rig(one_stage("http", 150), None)
    for _ in range(2):
        await traffic(rig, answers(status=500), 2)
        assert {got.status for got in (await traffic(rig, answers(), 15))[70:]} == {200}
