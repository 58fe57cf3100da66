"""The websockets library's client and server, with the gateway between them."""

import asyncio
import contextlib

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from gateway.server import gateway
from gateway.server.http1 import websocket
from tests.support.loopback import running, until
from tests.support.ports import absent_url
from tests.support.rig import one_stage
from tests.support.upstreams import answers

pytestmark = pytest.mark.sockets


async def echo(session):
    with contextlib.suppress(ConnectionClosed):
        async for message in session:
            await session.send(message)


@contextlib.asynccontextmanager
async def sessions(plan, handler=echo, over_http=None):
    """An upstream whose URL is `ws` is pointed at a WebSocket server that runs `handler`."""
    seen = []

    async def noted(session):
        seen.append(session)
        await handler(session)

    async with serve(noted, "127.0.0.1", 0, max_size=None, subprotocols=None, ping_interval=None) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for upstream in plan["upstreams"].values():
            upstream["urls"] = [url if each == "ws" else each for each in upstream["urls"]]
        async with running(plan, over_http or answers()) as rig:

            def opened(path="/p/s/v1/realtime", **options):
                defaults = {"proxy": None, "max_size": None, "ping_interval": None}
                return connect(rig.url.replace("http", "ws") + path, **defaults | options)

            async def line():
                await until(lambda: rig.log.of("call"))
                return rig.log.of("call")[-1]

            rig.open, rig.sessions, rig.line = opened, seen, line
            yield rig


def stage(budget_ms=30_000, upstream=None, **keys):
    return one_stage("openai", budget_ms, upstream={"urls": ["ws"]} | (upstream or {}), **keys)


async def refusal(opening):
    with pytest.raises(InvalidStatus) as raised:
        await opening
    return raised.value.response


@pytest.mark.parametrize("compression", ["deflate", None])
@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_messages_flow_both_ways_past_the_allowance_and_the_session_is_one_line(compression, mode):
    async with sessions(stage(500, mode=mode, limits={"max_body_mb": 1})) as rig:
        async with rig.open("/p/s/v1/realtime?intent=x", compression=compression) as session:
            await asyncio.sleep(0.6)
            for message in ("héllo", b"", bytes(range(256)) * 20_000):
                await session.send(message)
                assert await session.recv() == message
            await session.close(4000, "Done.")
        line, request = await rig.line(), rig.sessions[0].request
    assert (rig.sessions[0].close_code, session.response.headers["x-budget-outcome"]) == (4000, "ok")
    assert request.path == "/v1/realtime?intent=x" and int(request.headers["x-remaining-budget-ms"]) < 500
    assert (line["protocol"], line["status"], line["outcome"], len(rig.log.of("call"))) == ("websocket", 101, "ok", 1)
    assert line["elapsed_ms"] < 500 < line["total_ms"]


async def test_a_server_may_speak_first_and_close_at_once():
    async def brief(session):
        await session.send("session.created")
        await session.close(4001, "Bye.")

    async with sessions(stage(), brief) as rig, rig.open() as session:
        assert await session.recv() == "session.created"
        await session.wait_closed()
        assert (session.close_code, session.close_reason, (await rig.line())["outcome"]) == (4001, "Bye.", "ok")


async def test_a_late_handshake_gets_504_since_no_local_answer_can_stand_in():
    plan = one_stage("http", 300, fallback=["cache", "skip", {"static": {"text": "Sorry."}}])
    async with sessions(plan, over_http=lambda _: asyncio.Event().wait()) as rig:
        response = await refusal(rig.open())
    assert response.status_code == 504 and b"did not begin in time" in response.body


async def test_an_upstreams_refusal_passes():
    async with sessions(one_stage("http", 30_000), over_http=answers({"no": 1}, status=403)) as rig:
        response = await refusal(rig.open())
    assert (response.status_code, bytes(response.body)) == (403, b'{"no": 1}')


async def test_the_handshake_gets_keys_failover_and_a_fallback_upstream_with_its_model():
    plan = stage(upstream={"urls": [absent_url(), "http://u"]}, fallback=[{"upstream": "spare", "model": "small"}])
    plan["upstreams"]["spare"] = {"kind": "openai", "urls": ["ws"], "headers": {"Authorization": "Bearer plans"}}
    async with sessions(plan | {"auth": {"keys": "open"}}, over_http=answers(status=500)) as rig:
        assert (await refusal(rig.open())).status_code == 401
        async with rig.open(
            "/p/s/v1/realtime?model=big&api_key=own", additional_headers={"X-Gateway-Key": "open"}
        ) as session:
            assert session.response.headers["x-budget-outcome"] == "fallback"
    request = rig.sessions[0].request
    assert (request.path, request.headers["authorization"]) == ("/v1/realtime?model=small", "Bearer plans")


async def test_an_operator_route_and_another_page_are_refused():
    async with sessions(stage() | {"cors": {"origins": "https://app.test"}}) as rig:
        assert (await refusal(rig.open("/p/s/sleep"))).status_code == 403
        assert (await refusal(rig.open(origin="https://other.test"))).status_code == 403 and not rig.sessions
        for origin in ("https://app.test", rig.url):
            await (await rig.open(origin=origin)).close()


@pytest.mark.parametrize("key", ["idle", "stream"])
async def test_a_limit_closes_the_session_with_its_reason(key):
    async with sessions(stage(**{f"{key}_ms": 300})) as rig, rig.open() as session:
        await session.wait_closed()
        await rig.sessions[0].wait_closed()
        assert session.close_code == 1011 and session.close_reason.startswith(f"{key}_exceeded: ")
        assert (await rig.line())["outcome"] == "timeout"


async def test_a_caller_that_only_sends_is_not_idle():
    async with sessions(stage(idle_ms=1500), lambda session: session.wait_closed()) as rig, rig.open() as session:
        for _ in range(10):
            await session.send(b"audio")
            await asyncio.sleep(0.2)
        assert session.close_code is None


async def test_a_server_that_vanishes_is_an_error():
    async with sessions(stage()) as rig, rig.open() as session:
        rig.sessions[0].transport.abort()
        await session.wait_closed()
        assert (session.close_code, (await rig.line())["error"]) == (1011, "upstream_broke_off")


async def test_what_a_caller_sent_before_it_vanished_arrives():
    received = []

    async def collect(session):
        with contextlib.suppress(ConnectionClosed):
            async for message in session:
                received.append(message)  # noqa: PERF401 (it ends with an error)

    async with sessions(stage(), collect) as rig:
        session = await rig.open(compression=None)
        for _ in range(50):
            await session.send(bytes(10_000))
        session.transport.close()
        await until(lambda: len(received) == 50)
        assert (await rig.line())["outcome"] == "cancelled"


async def test_a_slow_reader_holds_up_the_writer_in_both_directions():
    sent = {"caller": 0, "server": 0}

    async def pour(session, side):
        with contextlib.suppress(ConnectionClosed):
            for _ in range(400):
                await session.send(bytes(1 << 20))
                sent[side] += 1

    async with sessions(stage(), lambda session: pour(session, "server")) as rig:
        session = await rig.open(compression=None, max_queue=1)
        pouring = asyncio.create_task(pour(session, "caller"))
        await asyncio.sleep(2)
        assert 0 < min(sent.values()) <= max(sent.values()) < 200
        session.transport.abort()
        rig.sessions[0].transport.abort()
        await pouring


async def test_a_session_counts_as_a_connection_and_holds_a_slot():
    async with sessions(stage(500, upstream={"max_concurrency": 1}, limits={"max_connections": 2})) as rig, rig.open():
        assert (await refusal(rig.open())).headers["x-budget-outcome"] == "shed"
        await rig.connect()
        assert b"limits.max_connections" in (await (await rig.connect()).call("GET /p/s/x")).body


async def test_a_stop_closes_the_session_as_going_away(monkeypatch):
    monkeypatch.setattr(gateway, "MIN_DRAIN_S", 0)
    async with sessions(stage(1000)) as rig, rig.open() as session:
        rig.stop()
        await session.send("still here")
        assert await session.recv() == "still here"
        await session.wait_closed()
        assert session.close_code == 1001
        await rig.serving


async def test_a_session_with_the_application_starts_no_run_that_its_turns_would_outlive():
    plan = one_stage("http", 30_000, pipeline={"entry": "app"})
    plan["upstreams"]["app"] = {"kind": "http", "urls": ["ws"]}
    claims = {"X-Budget-Id": "theirs", "baggage": "budget.id=theirs,user=1"}
    async with sessions(plan) as rig:
        async with rig.open("/p/entry/talk", additional_headers=claims) as session:
            await session.send("hi")
            assert await session.recv() == "hi"
        line, headers = await rig.line(), rig.sessions[0].request.headers
    assert (line["stage"], line["linked"], rig.log.of("run")) == ("entry", False, [])
    assert (headers.get("x-budget-id"), headers["baggage"], headers["x-forwarded-prefix"]) == (
        None,
        "user=1",
        "/p/entry",
    )


async def test_a_key_offered_as_a_subprotocol_does_not_reach_an_upstream_with_its_own():
    async with sessions(stage(upstream={"headers": {"Authorization": "Bearer plans"}})) as rig:
        await (await rig.open(subprotocols=["realtime", "openai-insecure-api-key.callers"])).close()
    assert rig.sessions[0].request.headers["sec-websocket-protocol"] == "realtime"


async def test_sessions_neither_fill_an_automatic_limit_nor_open_the_breaker_when_they_break():
    async with sessions(stage(upstream={"max_concurrency": "auto"}, breaker={"min_calls": 4})) as rig:
        opened = [await rig.open() for _ in range(12)]
        for session, served in zip(opened, rig.sessions, strict=True):
            served.transport.abort()
            await session.wait_closed()
        await (await rig.open()).close()


async def test_a_caller_that_has_gone_frees_its_slot_although_the_upstream_does_not_read(monkeypatch):
    monkeypatch.setattr(websocket, "_LAST_FRAMES_S", 0.1)

    async def only_ticks(session):
        session.transport.pause_reading()
        with contextlib.suppress(ConnectionClosed):
            while True:
                await session.send("tick")
                await asyncio.sleep(0.01)

    async with sessions(stage(), only_ticks) as rig:
        session = await rig.open(compression=None)
        session.transport.write(Frame(Opcode.BINARY, bytes(50 << 20)).serialize(mask=True))
        await asyncio.sleep(0.5)
        session.transport.abort()
        assert (await rig.line())["outcome"] == "cancelled"


HANDSHAKE = b"GET /p/s/x HTTP/1.1\r\nHost: g\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
ACCEPTED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


@pytest.mark.parametrize("speaker", ["caller", "server"])
async def test_last_words_reach_a_slow_reader_that_is_still_sending(speaker):
    masks = speaker == "caller"
    words = Frame(Opcode.BINARY, bytes(800_000)).serialize(mask=masks) + Frame(Opcode.CLOSE, b"").serialize(mask=masks)
    heard = asyncio.Future()

    async def speak(reader, writer):
        writer.write(words)
        writer.write_eof()
        await reader.read()
        writer.close()

    async def listen(reader, writer):
        received = b""
        with contextlib.suppress(OSError):
            while chunk := await reader.read(16_000):
                received += chunk
                if len(received) < len(words):
                    writer.write(Frame(Opcode.BINARY, b"audio").serialize(mask=not masks))
                await asyncio.sleep(0.005)
        heard.set_result(received)
        writer.close()

    async def accept(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(ACCEPTED)
        await (listen if masks else speak)(reader, writer)

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        plan = one_stage("http", 30_000, upstream={"urls": [f"127.0.0.1:{server.sockets[0].getsockname()[1]}"]})
        async with sessions(plan) as rig:
            client = await rig.connect()
            client.writer.write(HANDSHAKE)
            await client.reader.readuntil(b"\r\n\r\n")
            await (speak if masks else listen)(client.reader, client.writer)
            assert (await heard == words, (await rig.line())["outcome"]) == (True, "ok")
