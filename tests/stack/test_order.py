"""Any mix of layers, faults and departures: each call ends on time with one outcome, and nothing is left behind."""

import asyncio
from random import Random

import pytest

from gateway.core import Outcome
from gateway.layers.resilience.breaker import breakers_in
from tests.support.random_plans import BUDGET_MS, random_call, random_plan, random_upstream
from tests.support.rig import Rig
from tests.support.traffic import poisson
from tests.support.virtual_time import pause


@pytest.mark.parametrize("seed", range(100))
async def test_every_call_ends_on_time_with_one_outcome_and_leaves_nothing(seed):
    rng, tasks_before = Random(seed), asyncio.all_tasks()
    rig = Rig(random_plan(rng), random_upstream(rng))
    watching = asyncio.create_task(rig.stacks.upstreams.watch_replicas())

    async def call(number):
        got, left, leave_after = await random_call(rig, rng, number)
        assert got.took <= (BUDGET_MS if left is None else left) + 1e-6
        assert leave_after is not None or got.outcome in list(Outcome)

    calls = await poisson(rate := rng.choice([50, 500]), 100 / rate, call, seed)
    watching.cancel()
    await pause(300_001)  # a request may have been left to run on
    lines = rig.log.of("call")
    assert len(lines) == rig.metric("calls_total") == len(calls)
    assert not [line for line in lines if line.get("error") == "internal_error"]
    assert rig.metric("pool_slots_in_use") == rig.metric("pool_queued") == 0
    assert rig.in_flight == 0 and all(seen.task.done() for seen in rig.seen)
    writes = [seen.body for seen in rig.seen if seen.url.endswith("unknown") and not seen.was_refused]
    assert len(writes) == len(set(writes))
    assert asyncio.all_tasks() == tasks_before
    assert not any(breaker._is_probing for _, breakers in breakers_in(rig.stacks.registry) for breaker in breakers)
