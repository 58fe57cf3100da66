import asyncio
import gc
from functools import partial
from random import Random

import grpc
import pytest

from benchmarks import mischief
from gateway.core import Branch, Call, Outcome, Reply, Request, Trace
from gateway.core.failures import Failure
from gateway.server.http1.connection import Connection
from tests.support.grpc_loopback import METHOD, echo, grpc_stage, running_grpc, silent
from tests.support.loopback import running, until
from tests.support.ports import absent_url
from tests.support.random_guards import random_guarded_calls
from tests.support.random_plans import random_call, random_plan, random_upstream
from tests.support.rig import Rig, one_stage
from tests.support.traffic import poisson
from tests.support.upstreams import hangs
from tests.support.virtual_time import pause

PARTS = Call, Request, Branch, Trace, Reply, Failure


def parts_of_calls(objects):
    return [type(each).__name__ for each in objects if isinstance(each, PARTS)]


@pytest.fixture
def cycles():
    """Gives what only the collector could have freed, since the test began."""

    def found():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return list(gc.garbage)

    gc.collect()
    gc.disable()
    yield found
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


@pytest.mark.sockets
async def test_a_call_that_succeeds_leaves_no_cycle_with_every_layer_on(cycles):
    upstream = mischief.Upstream(1)
    upstream.fault_share = 0
    async with await upstream.listen() as server:
        plan = mischief.plan(server.sockets[0].getsockname()[1])
        pipeline = plan["pipelines"]["p"]
        pipeline["budget_ms"] = 600_000
        for stage in pipeline["stages"]:
            stage |= {"budget_ms": 100_000, "hedge": {"after_ms": 50_000}, "idle_ms": None}
        async with running(plan, hangs) as up:
            callers = mischief.Callers(2, int(up.url.rpartition(":")[2]))
            callers.rude_share, callers.patience_s = 0, 60
            for number in range(4):
                await callers.run(f"run-{number}")
            await until(lambda: len(up.log.of("call")) == callers.calls.total())
            assert {line["status"] for line in up.log.of("call")} == {200}
            assert [each for each in cycles() if isinstance(each, (*PARTS, Connection))] == []
        server.close()


@pytest.mark.sockets
@pytest.mark.parametrize("rude_share", [0, 0.5], ids=["fails", "is cancelled"])
async def test_a_call_over_real_connections_leaves_no_cycle_when_it(cycles, rude_share):
    upstream = mischief.Upstream(1)
    upstream.fault_share = 0.7
    async with (
        await upstream.listen() as server,
        running(mischief.plan(server.sockets[0].getsockname()[1]), hangs) as up,
    ):
        callers = mischief.Callers(2, int(up.url.rpartition(":")[2]))
        callers.rude_share = rude_share
        await asyncio.gather(*(callers.run(f"run-{number}") for number in range(40)))
        await until(lambda: not up.gateway._proxy._handlers)
        assert {line["outcome"] for line in up.log.of("call")} - {"ok"}
        assert parts_of_calls(cycles()) == []
        server.close()


@pytest.mark.sockets
@pytest.mark.parametrize("url", [absent_url, lambda: "https://127.0.0.1:{port}"], ids=["refused", "no TLS"])
async def test_a_call_that_gets_no_connection_leaves_no_cycle(cycles, url):
    async with running(one_stage("http", 30_000, upstream={"urls": url()}), hangs) as up:
        assert (await (await up.connect()).call("POST /p/s/x", body=b"x")).json["code"] == "upstream_unreachable"
        assert parts_of_calls(cycles()) == []


async def test_a_call_leaves_no_cycle_whether_it_succeeds_fails_or_is_cancelled(cycles):
    rigs = []  # kept, since only a call's parts are in question
    for seed in range(40):
        rng = Random(seed)
        rigs.append(rig := Rig(random_plan(rng), random_upstream(rng)))
        await poisson(rate := rng.choice([50, 500]), 100 / rate, partial(random_call, rig, rng), seed)
    await pause(1)
    outcomes = {line["outcome"] for rig in rigs for line in rig.log.of("call")}
    assert outcomes == set(Outcome) - {Outcome.REJECTED, Outcome.FILTERED}
    assert parts_of_calls(cycles()) == []


@pytest.mark.sockets
@pytest.mark.parametrize("handler", [echo, silent])
@pytest.mark.parametrize(
    ("kind", "method", "keys"),
    [("qdrant", "/qdrant.Points/Count", {}), ("grpc", METHOD, {"idempotent": True}), ("grpc", METHOD, {})],
)
async def test_no_cycle_keeps_a_grpc_call_or_its_messages(cycles, handler, kind, method, keys):
    def call(address):
        with grpc.insecure_channel(address) as channel:
            return [channel.unary_unary(method).future(b"").exception() for _ in range(2)]

    async with running_grpc(grpc_stage(kind, 200, **keys), handler) as rig:
        await asyncio.to_thread(call, rig.address)
        await rig.lines(2)
        await asyncio.sleep(0.1)
        found = cycles()
    assert parts_of_calls(found) == []
    # These two hold their request.
    assert not any(isinstance(each, grpc.aio.UnaryUnaryCall | grpc.aio.UnaryStreamCall) for each in found)


async def test_guarded_calls_leave_no_cycle(cycles):
    rigs = [await random_guarded_calls(Random(seed)) for seed in range(60)]
    assert parts_of_calls(cycles()) == [] and any(classifier.passed for _, classifier in rigs)
