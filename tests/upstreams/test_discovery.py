"""Replicas that come and go behind a name."""

import asyncio
import contextlib

from tests.support.rig import Rig, one_stage
from tests.support.traffic import hosts, poisson
from tests.support.upstreams import answers
from tests.support.virtual_time import pause


@contextlib.asynccontextmanager
async def behind_a_name(addresses, handler=None):
    async def lookup(host):
        assert host == "pods"
        if not addresses:
            raise OSError("no such name")
        return list(addresses)

    plan = one_stage("http", 10_000, upstream={"urls": "dns+http://pods:8000/api", "ramp_s": 1})
    rig = Rig(plan, handler or answers(after=100), lookup=lookup)
    discovery = asyncio.create_task(rig.stacks.upstreams.watch_replicas())
    await pause(1)
    yield rig
    discovery.cancel()


async def called_hosts(rig):
    await pause(4000)
    del rig.seen[:]
    assert {got.status for got in await poisson(50, 2, lambda _: rig.call("/p/s/x"))} == {200}
    return set(hosts(rig.seen))


async def test_each_address_is_a_replica_and_is_called_under_the_name():
    addresses = ["10.0.0.1", "[fd00::2]"]
    async with behind_a_name(addresses) as rig:
        assert await called_hosts(rig) == {"10.0.0.1:8000", "[fd00::2]:8000"}
        assert {(seen.header("host"), seen.url[-6:]) for seen in rig.seen} == {("pods:8000", "/api/x")}
        addresses[:] = ["10.0.0.1", "10.0.0.3"]
        assert await called_hosts(rig) == {"10.0.0.1:8000", "10.0.0.3:8000"} and rig.metric("replica_ready") == 2


async def test_a_name_that_cannot_be_resolved_is_tried_as_it_is_and_later_keeps_its_addresses():
    addresses = []
    async with behind_a_name(addresses) as rig:
        assert await called_hosts(rig) == {"pods:8000"}
        addresses.append("10.0.0.1")
        assert await called_hosts(rig) == {"10.0.0.1:8000"}
        addresses.clear()
        assert await called_hosts(rig) == {"10.0.0.1:8000"}


async def test_a_call_on_a_replica_that_has_gone_ends_as_it_would():
    addresses = ["10.0.0.1"]
    async with behind_a_name(addresses, answers(after=5000)) as rig:
        call = asyncio.create_task(rig.call("/p/s/x"))
        addresses[:] = ["10.0.0.2"]
        assert (await call).status == 200 and rig.metric("replica_ready", replica="http://10.0.0.1:8000/api") == 0


async def test_the_longest_name_that_a_service_may_have():
    async def lookup(_):
        return ["10.0.0.1"]

    rig = Rig(one_stage("http", 100, upstream={"urls": f"dns+http://{'a' * 63}:8000"}), answers(), lookup=lookup)
    discovery = asyncio.create_task(rig.stacks.upstreams.watch_replicas())
    await pause(1)
    assert (await rig.call("/p/s/x")).status == 200 and rig.seen[0].header("host") == f"{'a' * 63}:8000"
    discovery.cancel()
