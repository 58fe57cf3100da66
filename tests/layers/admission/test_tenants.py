"""Tenants share a full upstream by their weights. Run with -s for the figures."""

import asyncio
import itertools
from random import Random

import pytest
from pytest import approx

from gateway.core import now
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.traffic import by_host, poisson
from tests.support.upstreams import Workers, answers
from tests.support.virtual_time import pause

CAPACITY, SECONDS = 40, 20  # calls a second


def server(seed=1):
    """Four workers. A call takes about 100 ms, or as many times that as it says."""
    rng = Random(seed)
    return Workers(4, lambda seen: 100 * seen.json.get("size", 1) * rng.lognormvariate(-0.02, 0.2))


def keys(**weights):
    return {"auth": {"keys": {name: {"key": name, "weight": weight} for name, weight in weights.items()}}}


def one_call(workers, more=None, **pipeline):
    rig = Rig(one_stage("http", 1000, upstream={"max_concurrency": 4}, pipeline=pipeline) | (more or {}), workers)

    async def run(headers, size):
        return (await rig.call("/p/s/x", {"size": size}, headers=headers)).status == 200

    return run


def three_stages(workers, more=None, **pipeline):
    """The last is the bottleneck, so that runs are refused at the first."""
    plan, ids = five_stages(**pipeline) | (more or {}), itertools.count()
    plan["upstreams"]["llm"] = {"kind": "http", "urls": ["http://llm"], "max_concurrency": 4}
    plan["pipelines"]["chat"]["stages"][2] |= {"upstream": "llm", "budget_ms": 1000, "max_ms": 1000}
    rig = Rig(plan, by_host(u=answers(after=60), llm=workers))

    async def run(headers, size):
        run_id = f"r{next(ids)}"
        for stage in ("intent", "retrieval", "generation"):
            if (await rig.call(f"/chat/{stage}/x", {"size": size}, run=run_id, headers=headers)).status != 200:
                return False
        return True

    return run


async def sent(run, key, rate, *, seconds=SECONDS, size=1, header="x-gateway-key"):
    """The share of its runs that were on time, and how much of the capacity they used."""
    ends_at = now() + seconds

    async def one(number):
        return await run({header: key(number) if callable(key) else key}, size), now() <= ends_at

    results = await poisson(rate, seconds, one, seed=len(str(key)))
    good = sum(is_good and in_time for is_good, in_time in results)
    return sum(is_good for is_good, _ in results) / len(results), good * size / seconds / CAPACITY


EACH_SHAPE = pytest.mark.parametrize("shape", [one_call, three_stages])


@EACH_SHAPE
async def test_a_tenant_within_its_share_is_on_time_beside_one_at_ten_times_the_capacity(shape):
    run = shape(server(), keys(noisy=1, calm=1))
    (_, loud), (on_time, quiet) = await asyncio.gather(sent(run, "noisy", 400), sent(run, "calm", 0.35 * CAPACITY))
    print(f"\n{shape.__name__}: {on_time:.1%} on time, goodput {loud + quiet:.1%}")
    assert on_time >= 0.99 and loud + quiet >= 0.95


@EACH_SHAPE
@pytest.mark.parametrize(("rates", "size"), [((100, 100), 1), ((50, 150), 1), ((100, 40), 3)])
async def test_busy_tenants_get_slot_time_by_their_weights(shape, rates, size):
    run = shape(server(), keys(large=3, tiny=1))
    (_, large), (_, tiny) = await asyncio.gather(sent(run, "large", rates[0]), sent(run, "tiny", rates[1], size=size))
    print(f"\n{shape.__name__}, {rates} a second, size {size}: {large / tiny:.2f} to 1, goodput {large + tiny:.1%}")
    assert large / tiny == approx(3, rel=0.1) and large + tiny >= 0.95


@EACH_SHAPE
async def test_absence_earns_no_credit_and_idle_slots_cost_nothing(shape):
    run = shape(server(), keys(early=1, late=1))
    await sent(run, "late", 10, seconds=2)
    _, alone = await sent(run, "early", 100, seconds=20)
    (_, early), (_, late) = await asyncio.gather(*(sent(run, key, 100, seconds=8) for key in ("early", "late")))
    assert alone >= 0.95 and early == approx(late, rel=0.2)


@EACH_SHAPE
async def test_a_tenant_for_each_call_costs_no_goodput(shape):
    _, goodput = await sent(shape(server(), tenant="x-user"), str, 200, header="x-user", seconds=10)
    print(f"\n{shape.__name__}, a tenant for each call: goodput {goodput:.1%}")
    assert goodput >= 0.9


async def test_a_long_pipeline_does_not_crowd_a_short_one_out_of_their_pool():
    plan, ids = five_stages(), itertools.count()
    plan["upstreams"]["llm"] = {"kind": "http", "urls": ["http://llm"], "max_concurrency": 4}
    plan["pipelines"]["chat"]["stages"][2] |= {"upstream": "llm"}
    plan["pipelines"]["short"] = {"budget_ms": 1000, "stages": [{"name": "s", "upstream": "llm", "budget_ms": 1000}]}
    rig = Rig(plan, by_host(u=answers(), llm=server()))

    async def run(headers, _):
        path = "/short/s/x" if headers["name"] == "short" else "/chat/generation/x"
        return (await rig.call(path, {}, run=f"r{next(ids)}")).status == 200

    _, (on_time, _) = await asyncio.gather(sent(run, "chat", 120, header="name"), sent(run, "short", 10, header="name"))
    assert on_time >= 0.99


async def test_a_full_queue_drops_a_call_of_the_tenant_with_most_waiting():
    plan = one_stage("http", 10_000, upstream={"pool": "gpu"}) | keys(noisy=1, calm=1)
    rig = Rig(plan | {"pools": {"gpu": {"max_concurrency": 1, "max_queue": 4}}}, answers(after=100))
    calls = (rig.call("/p/s/x", headers={"x-gateway-key": key}) for key in ["noisy"] * 5 + ["calm"] * 2)
    assert [got.status for got in await asyncio.gather(*calls)] == [200, 200, 200, 503, 503, 200, 200]


async def test_within_a_tenant_a_run_under_way_goes_first_and_priority_comes_before_any_share():
    plan = five_stages() | keys(a=1, b=1000)
    plan["upstreams"]["u"]["max_concurrency"] = 1
    rig = Rig(plan, answers(after=10))

    async def call(name, stage, key, **headers):
        await rig.call(f"/chat/{stage}/{name}", headers={"x-gateway-key": key, **headers})

    low = {"x-budget-priority": "low"}
    waiting = call("first", "intent", "a"), call("low", "intent", "b", **low), call("new", "intent", "a")
    await asyncio.gather(*waiting, call("under-way", "safety", "a"))
    await pause(100)
    assert [seen.url.rpartition("/")[2] for seen in rig.seen] == ["first", "under-way", "new", "low"]
