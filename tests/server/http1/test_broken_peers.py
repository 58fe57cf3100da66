"""Over real sockets: callers that leave and upstreams that misbehave."""

import asyncio
import json
import socket
import struct

import httpx
import pytest

from gateway.server.http1 import connection
from tests.support.loopback import running, until
from tests.support.ports import absent_url
from tests.support.rig import GENERATE, one_stage
from tests.support.upstreams import CHAT, STREAM, Llm, answers, breaks, chunk, hangs, streams

pytestmark = pytest.mark.sockets

HTTP, OPENAI = one_stage("http", 50_000), one_stage("openai", 50_000)


@pytest.mark.parametrize(
    ("handler", "body", "missing_bytes"),
    [(hangs, CHAT, 0), (streams(then=hangs), STREAM, 0), (Llm(), CHAT, 0), (Llm(), STREAM, 0), (hangs, CHAT, 2 << 20)],
)
async def test_a_caller_that_leaves_in_any_phase_cancels_the_upstream_call(handler, body, missing_bytes):
    raw = json.dumps(body).encode()
    async with running(OPENAI, handler) as rig:
        client = await rig.connect()
        path = "/p/s/v1/audio/transcriptions" if missing_bytes else GENERATE
        kind = "Content-Type: " + ("audio/wav" if missing_bytes else "application/json")
        client.send(f"POST {path}", kind, f"Content-Length: {len(raw) + missing_bytes}", body=raw)
        await until(lambda: rig.seen)
        if isinstance(handler, Llm) and body is STREAM:
            await client.event()
        client.writer.close()
        await rig.seen[0].hung_up.wait()
        await until(lambda: rig.log.raw)
    assert [line["outcome"] for line in rig.log.of("call")] == ["cancelled"]


async def test_a_timeout_closes_the_upstreams_connection():
    async with running(one_stage("http", 1000), hangs) as rig:
        assert (await (await rig.connect()).call("GET /p/s/x")).status == 504
        await rig.seen[0].hung_up.wait()


@pytest.mark.parametrize(("kind", "path", "requests"), [("openai", "/v1/embeddings", 6), ("http", "/orders", 4)])
async def test_a_closed_idle_connection_is_no_error_and_repeats_no_write(kind, path, requests):
    async def closes_on_reuse(peer):
        await (breaks if peer.nth_on_connection else answers())(peer)

    async with running(one_stage(kind, 50_000), closes_on_reuse) as rig:
        client = await rig.connect()
        assert [(await client.call(f"POST /p/s{path}", body={})).status for _ in range(4)] == [200] * 4
    assert len(rig.seen) == requests


async def test_a_streams_connection_is_used_again():
    async with running(OPENAI, Llm(ttft=1, per_token=1, length=3)) as rig:
        client = await rig.connect()
        for _ in range(10):
            await client.call(f"POST {GENERATE}", body=CHAT)
    assert max(peer.nth_on_connection for peer in rig.seen) >= 2


@pytest.mark.parametrize(
    ("raw", "code"),
    [
        (b"", "upstream_closed"),
        (b"\x00\x00\x12\x04 not HTTP\r\n\r\n", "upstream_invalid"),
        (b"HTTP/1.1 999 Odd\r\nContent-Length: 0\r\n\r\n", "upstream_invalid"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", "upstream_broke_off"),
    ],
)
async def test_a_broken_answer_is_a_502_that_names_the_cause(raw, code):
    async def handler(peer):
        peer.writer.write(raw)
        peer.drop()

    async with running(HTTP, handler) as rig:
        got = await (await rig.connect()).call("PUT /p/s/x", body=b"once")
    assert (got.status, got.outcome, got.json["code"], len(rig.seen)) == (502, "error", code, 1)


async def test_an_upstream_that_is_down_is_a_502():
    async with running(one_stage("http", 50_000, upstream={"urls": absent_url()}), hangs) as rig:
        got = await (await rig.connect()).call("GET /p/s/x")
    assert (got.status, got.json["code"]) == (502, "upstream_unreachable")


async def test_a_byte_stream_that_breaks_off_reaches_the_caller_as_incomplete():
    async with running(HTTP, streams(b"data: 1\n\n", b"data: 2\n\n", then=breaks)) as rig:
        got = await (await rig.connect()).call("GET /p/s/x")
    assert got.status in (200, 502) and got.whole == (got.status == 502)
    assert rig.log.of("call")[0]["outcome"] == "error"


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_gets_a_413_that_the_caller_can_read(chunked):
    async def pieces():
        for _ in range(48):
            yield b"x" * (1 << 16)

    plan = one_stage("http", 50_000, limits={"max_body_mb": 0.5})
    async with running(plan, hangs) as rig, httpx.AsyncClient(trust_env=False, timeout=30) as client:
        response = await client.post(f"{rig.url}/p/s/x", content=pieces() if chunked else b"x" * (3 << 20))
    assert (response.status_code, response.headers["connection"]) == (413, "close")
    assert "max_body_mb" in response.json()["detail"]


async def test_a_caller_that_stops_reading_an_unlimited_stream_is_dropped(monkeypatch):
    async def floods(peer):
        peer.begin("audio/pcm")
        while True:
            peer.write(b"x" * (1 << 16))
            await peer.writer.drain()
            await asyncio.sleep(0)

    monkeypatch.setattr(connection, "WRITE_STALL_S", 0.1)
    async with running(one_stage("http", 50_000, until="first_token"), floods) as rig:
        (await rig.connect()).send("GET /p/s/x")
        await until(lambda: rig.log.raw)
        await rig.seen[0].hung_up.wait()
    assert rig.log.of("call")[0]["outcome"] == "cancelled"


@pytest.mark.parametrize("fields", [(), ("Connection: close",)])
async def test_a_caller_that_never_reads_the_last_bytes_loses_its_connection(fields, monkeypatch):
    made, connection_made = [], connection.Connection.connection_made

    def with_a_small_buffer(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        made.append(self)
        connection_made(self, transport)

    monkeypatch.setattr(connection.Connection, "connection_made", with_a_small_buffer)
    monkeypatch.setattr(connection, "WRITE_STALL_S", 0.1)
    monkeypatch.setattr(connection, "KEEP_ALIVE_S", 1)
    async with running(HTTP, answers("x" * 50_000)) as rig:
        with socket.socket() as caller:
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            caller.connect(("127.0.0.1", httpx.URL(rig.url).port))
            caller.send("\r\n".join(["GET /p/s/x HTTP/1.1", "Host: gateway", *fields, "", ""]).encode())
            await until(lambda: rig.log.raw and not made[0]._port.connections)
    assert rig.log.of("call")[0]["status"] == 200


@pytest.mark.parametrize(("resets", "expected"), [(False, (200, None)), (True, (502, "upstream_broke_off"))])
async def test_an_answer_with_no_length_is_whole_only_if_its_connection_ends_tidily(resets, expected):
    async def unframed(peer):
        peer.writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n[1, 2")
        await asyncio.sleep(0.05)
        linger = struct.pack("ii", resets, 0)
        peer.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        peer.drop()

    async with running(HTTP, unframed) as rig:
        got = await (await rig.connect()).call("POST /p/s/x")
    assert (got.status, rig.log.of("call")[0].get("error")) == expected


async def test_garbage_behind_a_request_is_not_answered_inside_its_answer():
    async def begins(peer):
        peer.begin("audio/pcm")
        peer.write(b"sound")
        await may_end.wait()

    may_end = asyncio.Event()
    async with running(HTTP, begins) as rig:
        (client := await rig.connect()).send("GET /p/s/x")
        await client.reader.readuntil(b"sound\r\n")
        client.writer.write(b"\x00 garbage\r\n\r\n")
        await asyncio.sleep(0.05)
        may_end.set()
        assert (await client.reader.read()).startswith(b"0\r\n\r\nHTTP/1.1 400 ")


async def test_garbage_inside_a_body_gets_400():
    async with running(HTTP, answers()) as rig:
        (client := await rig.connect()).send("POST /p/s/x", "Transfer-Encoding: chunked", body=b"1\r\nx\r\nzz\r\n")
        got = await client.response()
    assert (got.status, got.outcome, rig.seen) == (400, "rejected", [])


async def test_trailers_do_not_become_headers():
    async with running(HTTP, answers()) as rig:
        body = b"1\r\nx\r\n0\r\nx-late: 1\r\n\r\n"
        (client := await rig.connect()).send("POST /p/s/x", "Transfer-Encoding: chunked", body=body)
        assert (await client.response()).status == 200
    assert (rig.seen[0].body, rig.seen[0].header("x-late")) == (b"x", None)


async def test_stopping_fails_readiness_lets_a_call_finish_and_logs_its_run():
    released = asyncio.Event()

    async def waits(peer):
        await released.wait()
        await answers()(peer)

    async with running(HTTP, waits) as rig, httpx.AsyncClient(trust_env=False, timeout=30) as admin:
        client = await rig.connect()
        client.send("GET /p/s/x", "X-Budget-Id: r")
        await until(lambda: rig.seen)
        rig.stop()
        assert (await admin.get(f"{rig.admin_url}/readyz")).status_code == 503
        released.set()
        assert (await client.response()).status == 200
    assert len(rig.log.of("run")) == 1


async def test_invalid_chunk_framing_is_an_error_at_once():
    async def garbles(peer):
        peer.begin()
        peer.event(chunk({"content": "Hi"}))
        await begun.wait()
        peer.writer.write(b"HTTP/1.1 500 Oops\r\n\r\n")
        await hangs(peer)

    begun = asyncio.Event()
    async with running(OPENAI, garbles) as rig:
        client, raw = await rig.connect(), json.dumps(STREAM).encode()
        client.send(f"POST {GENERATE}", f"Content-Length: {len(raw)}", body=raw)
        await client.event()
        begun.set()
        assert (await client.response()).events[-1]["error"]["code"] == "upstream_broke_off"


async def test_an_error_after_a_resend_is_not_to_be_retried():
    async with running(OPENAI, answers()) as rig:
        client = await rig.connect()
        await client.call("POST /p/s/v1/embeddings", body={})
        rig.upstream.handler = breaks
        got = await client.call("POST /p/s/v1/embeddings", body={})
    assert (got.status, got.header("x-budget-decisions"), got.header("x-should-retry")) == (502, "resend", "false")


@pytest.mark.parametrize(("status", "closes"), [(200, False), (500, False), (200, True)])
async def test_a_queued_call_takes_over_a_connection_only_from_a_server_that_keeps_them_open(
    monkeypatch, status, closes
):
    monkeypatch.setattr("gateway.transport.connection_reuse.WINDOW_S", 30)
    monkeypatch.setattr("gateway.transport.connection_reuse.WATCH_S", 0.5)

    async def upstream(peer):
        await answers(status=status, after=300)(peer)
        if closes:
            asyncio.get_running_loop().call_later(0.005, peer.drop)

    async with running(one_stage("http", 50_000, upstream={"max_concurrency": 1}), upstream) as rig:
        results = await asyncio.gather(*[(await rig.connect()).call("POST /p/s/x", body={}) for _ in range(7)])
        assert {got.status for got in results} == {status} and len(rig.seen) == 7
        assert any(peer.nth_on_connection for peer in rig.seen) == (status == 200 and not closes)
