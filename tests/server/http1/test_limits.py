"""Everything that a caller or an upstream can make grow is refused past its limit, and the rest goes on."""

import asyncio
import re

import httpx
import pytest

from gateway.server.http1 import connection
from tests.support.loopback import running
from tests.support.ports import free_port
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import with_spare
from tests.support.upstreams import STREAM, answers, chunk, hangs, streams
from tests.support.virtual_time import pause

MB = 1 << 20
SMALL = {"max_body_mb": 1, "buffer_mb": 2}


async def test_bodies_past_the_buffer_are_shed_until_there_is_room_again():
    rig = Rig(one_stage("http", 500, limits=SMALL), answers(after=100))
    large = b"x" * (MB - 1000)
    got = await asyncio.gather(*(rig.call("/p/s/x", body) for body in (large, large, large, b"x" * 60_000)))
    assert [each.status for each in got] == [200, 200, 503, 200]
    assert (
        got[2].arrivals == [0] and got[2].header("retry-after") == "1" and "limits.buffer_mb" in got[2].json["detail"]
    )
    assert len(rig.seen) == 3 and rig.metric("buffered_bytes") == 0
    assert (await rig.call("/p/s/x", large)).status == 200


async def test_a_body_of_unstated_length_is_shed_once_it_has_grown_too_large():
    rig = Rig(one_stage("http", 500, limits=SMALL), answers(after=100))
    pieces = (b"x" * 300_000, 1) * 3
    got = await asyncio.gather(*(rig.call("/p/s/x", (*pieces, b"x")) for _ in range(3)))
    assert sorted(each.status for each in got) == [200, 200, 503]
    assert rig.metric("buffered_bytes") == rig.in_flight == 0


async def test_answers_that_are_held_count_too_and_are_not_the_upstreams_fault():
    async def large_and_slow(seen):
        seen.begin("application/json")
        seen.write(b" " * (3 * MB))
        await pause(100)

    rig = Rig(one_stage("http", 500, limits=SMALL, breaker={"min_calls": 2}), large_and_slow)
    for _ in range(10):
        await rig.call("/p/s/x")
        assert rig.last_line["error"] == "buffers_full"
    assert rig.metric("breaker_open") == rig.metric("replica_ejections_total") == rig.metric("buffered_bytes") == 0


async def test_a_write_whose_answer_has_no_room_is_not_sent_again():
    plan = with_spare(one_stage("http", 500, limits=SMALL, fallback=[{"upstream": "spare"}]))
    rig = Rig(plan, answers("x" * (3 * MB)))
    got = await rig.call("/p/s/orders", b"{}")
    assert (got.status, got.header("retry-after"), len(rig.seen)) == (503, None, 1)


@pytest.mark.parametrize(
    "delta",
    [{"content": "x" * 100_000}, {"tool_calls": [{"index": 0, "function": {"arguments": "x" * 100_000}}]}],
    ids=["text", "tool_call"],
)
async def test_an_endless_answer_ends_in_an_error_event(delta):
    rig = Rig(one_stage("openai", 60_000, limits=SMALL), streams(*[chunk(delta)] * 50, then=hangs))
    got = await rig.call(GENERATE, STREAM)
    assert got.events[-1]["error"]["code"] == "buffers_full" and len(got.events) < 25
    assert rig.metric("buffered_bytes") == rig.in_flight == 0


async def test_an_observed_answer_passes_whole_but_only_its_start_is_kept():
    events = [chunk({"content": "x" * MB})] * 12
    rig = Rig(one_stage("openai", 60_000, mode="observe"), streams(*events, chunk({}, "stop")))
    got = await rig.call(GENERATE, STREAM)
    assert got.events[:12] == events and (rig.last_line["outcome"], rig.last_line["tokens"]) == ("ok", 8)


@pytest.mark.sockets
async def test_one_connection_too_many_is_refused_until_another_has_closed():
    plan = one_stage("http", 30_000, limits={"max_connections": 2}, port=(own_port := free_port()))
    async with running(plan, answers()) as up, httpx.AsyncClient(trust_env=False, timeout=30) as admin:
        first, second = await up.connect(), await up.connect(own_port)
        assert [(await each.call("GET /p/s/x")).status for each in (first, second)] == [200, 200]
        refused = await (third := await up.connect()).call("GET /p/s/x")
        assert (refused.status, refused.outcome) == (503, "shed") and b"limits.max_connections" in refused.body
        scrape = (await admin.get(f"{up.admin_url}/metrics")).text
        assert 'gateway_refused_connections_total{reason="too_many_connections"} 1.0' in scrape
        first.writer.close()
        assert await third.reader.read() == b""
        assert (await (await up.connect()).call("GET /p/s/x")).status == 200


@pytest.mark.sockets
@pytest.mark.parametrize("size", [70_000, 5_000_000])
@pytest.mark.parametrize("shape", ["GET /p/s/{}", "GET /p/s/x\nx-long: {}"])
async def test_a_head_that_is_too_large_is_refused(shape, size):
    async with running(one_stage("http", 30_000), answers()) as up:
        got = await (await up.connect()).call(*shape.format("x" * size).split("\n"))
        assert got.status == 431 and b"64 KB" in got.body and not up.seen
        assert (await (await up.connect()).call("GET /p/s/x", "x-long: " + "x" * 15_000)).status == 200


@pytest.mark.sockets
async def test_a_large_body_is_not_taken_for_part_of_a_head():
    async with running(one_stage("http", 30_000), answers()) as up:
        client = await up.connect()
        assert [(await client.call("POST /p/s/x", body=b"x" * 200_000)).status for _ in range(3)] == [200] * 3


@pytest.mark.sockets
async def test_a_flood_of_requests_on_one_connection_closes_it(capfd):
    async with running(one_stage("http", 30_000), answers()) as up:
        client = await up.connect()
        client.writer.write(b"GET /p/s/x HTTP/1.1\r\nhost: gateway\r\n\r\n" * (2 * connection.MAX_PIPELINED))
        statuses = re.findall(rb"HTTP/1.1 (\d+)", await client.reader.read())
    assert statuses == [b"200"] * (connection.MAX_PIPELINED + 1) + [b"429"]
    assert capfd.readouterr().err == ""


@pytest.mark.sockets
@pytest.mark.parametrize("sent", [b"", b"GET /p/s/x HTTP/1.1\r\nhost: gate"])
async def test_a_head_that_never_ends_loses_its_connection(sent, monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE_S", 0.1)
    async with running(one_stage("http", 30_000), answers()) as up:
        client = await up.connect()
        client.writer.write(sent)
        assert await client.reader.read() == b""
