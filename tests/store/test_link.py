"""Waiting for the store, and splitting limits. What its scripts do is tested on a real one."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from pytest import approx

from gateway.core import now
from gateway.store.connection import Link, StoreFailed
from gateway.store.peers import Peers
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.upstreams import answers
from tests.support.virtual_time import pause


class Store:
    """Lists the gateways that have been heard from, and knows no run or answer."""

    def __init__(self):
        self.takes_ms, self.is_gone, self.heard = 1, False, {}

    async def __call__(self, commands):
        if self.is_gone:
            raise StoreFailed("Connection refused.")
        await pause(self.takes_ms)
        return [self._beat(*each[4:6]) if each[3].endswith(":gateways") else None for each in commands]

    def _beat(self, name, limits):
        self.heard[name] = now(), limits
        return [(name.encode(), limits.encode()) for name, (at, limits) in self.heard.items() if now() - at < 2]


@contextlib.asynccontextmanager
async def gateway(store, plan, assumed=1):
    link = Link(store, "valkey:6379", "gateway", 0.02)
    sharing = SimpleNamespace(link=link, peers=Peers(link, assumed))
    rig = Rig(plan, answers(), sharing=sharing)
    rig.tasks = [asyncio.create_task(each.run()) for each in (sharing.peers, link)]
    await sharing.peers.has_tried.wait()
    yield rig
    for task in rig.tasks:
        task.cancel()


def limited(limit, **pool):
    return one_stage("http", 1000, upstream={"pool": "gpu"}) | {"pools": {"gpu": {"max_concurrency": limit, **pool}}}


def limits(*rigs):
    return sorted(rig.metric("pool_limit") for rig in rigs)


@pytest.mark.parametrize(("stage", "waits_ms"), [("intent", 8), ("generation", 20)])
async def test_a_stalled_store_costs_one_short_wait_and_then_none(stage, waits_ms):
    store = Store()
    async with gateway(store, five_stages()) as rig:
        assert (await rig.call(f"/chat/{stage}/x", run="a")).took == approx(1)
        store.takes_ms, took = 60_000, []
        for number in range(40):
            took.append((await rig.call(f"/chat/{stage}/x", run=number)).took)
            await pause(50)
        assert took == approx([waits_ms] + [0] * 39) and {line["outcome"] for line in rig.log.of("call")} == {"ok"}
        assert (rig.metric("store_up"), rig.metric("store_misses_total")) == (0, 40)
        store.takes_ms = 1
        await pause(2000)
        assert rig.metric("store_up") == 1


async def test_a_store_that_stays_slow_is_not_waited_for():
    store = Store()
    async with gateway(store, five_stages()) as rig:
        store.takes_ms = 50
        await pause(1000)
        assert (await rig.call("/chat/generation/x", run="a")).took == 0 and rig.stacks.sharing.link.state == "slow"


async def test_runs_are_still_logged_without_the_store():
    store = Store()
    store.is_gone = True
    async with gateway(store, five_stages()) as rig:
        await rig.call("/chat/extraction/x", run="a")
        await pause(1100)
        assert len(rig.log.of("run")) == 1


async def test_the_shares_add_up_to_the_limit_whatever_becomes_of_the_store():
    store, plan = Store(), limited(8)
    async with gateway(store, plan) as a, gateway(store, plan) as b, gateway(store, plan) as c:
        await pause(300)
        assert limits(a, b, c) == [2, 3, 3]
        for is_gone, takes_ms in ((True, 1), (False, 1), (False, 60_000), (False, 1)):
            store.is_gone, store.takes_ms, store.heard = is_gone, takes_ms, {}
            for _ in range(100):
                await pause(100)
                assert limits(a, b, c) == [2, 3, 3]
        c.tasks[0].cancel()
        await c.stacks.sharing.peers.leave()
        await pause(300)
        assert limits(a, b) == [4, 4]
        b.tasks[0].cancel()  # with no goodbye
        await pause(4500)
        assert limits(a) == [8] and a.metric("store_gateways") == 1


async def test_only_gateways_that_have_a_limit_split_it_and_none_is_left_with_nothing():
    store, plan = Store(), limited(2, reserve=1)
    async with gateway(store, plan) as a, gateway(store, five_stages()):
        await pause(300)
        assert limits(a) == [2]
        async with gateway(store, plan) as b, gateway(store, plan) as c:
            await pause(300)
            assert limits(a, b, c) == [1, 1, 1] and (await c.call("/p/s/x")).status == 200


async def test_a_gateway_that_starts_without_the_store_reckons_with_the_planned_number():
    store = Store()
    store.is_gone = True
    async with gateway(store, limited(8), assumed=3) as rig:
        assert limits(rig) == [2]


async def test_without_the_store_a_session_is_not_held_to_a_run_that_may_have_ended_elsewhere():
    store = Store()
    store.is_gone = True
    async with gateway(store, five_stages(correlate="x-session")) as rig:
        for stage in ("intent", "intent", "safety", "safety"):
            assert (await rig.call(f"/chat/{stage}/x", headers={"x-session": "s"})).status == 200
            await pause(4000)


@pytest.mark.parametrize(("answer", "is_up"), [(b"OK", 0), (StoreFailed("No."), 0), ([b"x", (b"\xff", b"gpu")], 1)])
async def test_a_store_that_says_anything_fails_no_call(answer, is_up):
    async def store(commands):
        return [answer if each[3].endswith(":gateways") else StoreFailed("Wrong type.") for each in commands]

    async with gateway(store, limited(8)) as rig:
        assert (await rig.call("/p/s/x", run="r")).status == 200 and (rig.metric("store_up"), limits(rig)) == (
            is_up,
            [8],
        )
