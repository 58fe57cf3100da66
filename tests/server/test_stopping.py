import asyncio

import pytest

from gateway.server import gateway as run
from tests.support.loopback import running, until
from tests.support.rig import GENERATE, one_stage
from tests.support.upstreams import STREAM, Llm, answers, hangs

pytestmark = pytest.mark.sockets


async def test_for_a_while_it_takes_calls_and_closes_their_connections():
    async with running(one_stage("http", 30_000), answers()) as rig:
        old = await rig.connect()
        assert (await old.call("GET /p/s/x")).header("connection") is None
        rig.stop(50)
        await asyncio.sleep(0)
        for client in (await rig.connect(), old):
            got = await client.call("GET /p/s/x")
            assert (got.status, got.header("connection")) == (200, "close")
        assert not rig.gateway.is_ready()


async def test_an_application_behind_the_entry_can_still_reach_its_stages():
    may_go_on = asyncio.Event()

    async def upstream(peer):
        if peer.target == "/ask":
            await may_go_on.wait()
            peer.send({"stage": (await (await rig.connect()).call("GET /p/s/x")).status})
        else:
            peer.send({})

    async with running(one_stage("http", 30_000, pipeline={"entry": "u"}), upstream) as rig:
        call = asyncio.create_task((await rig.connect()).call("GET /p/entry/ask"))
        await until(lambda: rig.seen)
        rig.stop()
        await asyncio.sleep(0.5)
        assert (await (await rig.connect()).call("GET /p/entry/ask")).json["code"] == "gateway_stopping"
        may_go_on.set()
        assert (await call).json == {"stage": 200}
        await rig.serving
        assert len(rig.log.of("run")) == 1


async def test_a_stream_that_no_budget_ends_is_ended_validly(monkeypatch):
    monkeypatch.setattr(run, "MIN_DRAIN_S", 0)
    async with running(one_stage("openai", 2000, until="first_token"), Llm(ttft=0)) as rig:
        call = asyncio.create_task((await rig.connect()).call(f"POST {GENERATE}", body=STREAM))
        await until(lambda: rig.seen)
        rig.stop()
        got = await call
        assert (got.whole, got.finishes) == (True, ["length"]) and b'"cut":"gateway_stopping"' in got.body


async def test_a_second_request_waits_for_nothing_and_the_call_is_still_logged():
    async with running(one_stage("http", 3_000_000), hangs) as rig:
        call = asyncio.create_task((await rig.connect()).call("GET /p/s/x"))
        await until(lambda: rig.seen)
        rig.stop(), rig.stop()
        await rig.serving
        assert (await call).status == 503 and rig.log.of("call")[0]["error"] == "gateway_stopping"
