"""Over real sockets: what goes in comes out."""

import asyncio
import gzip
import re
from random import Random

import pytest

from tests.support.loopback import running, until
from tests.support.rig import one_stage
from tests.support.upstreams import answers

pytestmark = pytest.mark.sockets

PLAN = one_stage("http", 50_000)


async def echo(peer):
    peer.send(peer.body, fields=[("content-type", "application/octet-stream")])


async def test_method_target_headers_and_bytes_survive_and_nothing_is_added():
    async def handler(peer):
        peer.send(peer.body[::-1], 201, [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("keep-alive", "5")])

    payload, target = bytes(range(256)) * 100, "/a%2Fb//caf%c3%a9?x=1&x=%20&y=a+b&z=%zz"
    fields = ["X-Tag: one", "X-Tag: two", "X-Name: Zoë", "Connection: x-hop", "X-Hop: 1"]
    async with running(PLAN, handler) as rig:
        client = await rig.connect()
        got = await client.call(f"PUT /p/s{target}", *fields, body=payload)
        await client.call("GET /p/s")
    first, second = rig.seen
    assert (first.method, first.target, first.body, second.target) == ("PUT", target, payload, "/")
    assert [value for name, value in first.fields if name in (b"x-tag", b"x-name")] == [b"one", b"two", "Zoë".encode()]
    added = {name.decode() for name, _ in second.fields} - {"content-length"}
    assert added == {"host", "via", "x-budget-id", "x-remaining-budget-ms"} and first.header("x-hop") is None
    assert 0 < int(first.header("x-remaining-budget-ms")) <= 50_000
    assert (got.status, got.body, got.header("keep-alive")) == (201, payload[::-1], None)
    assert [value for name, value in got.fields if name == b"set-cookie"] == [b"a=1", b"b=2"]


async def test_ids_that_are_not_utf8_are_forwarded_unchanged_and_stay_distinct():
    ids, echoed = [b"caf\xe9", b"caf\xe8", "café".encode()], []
    async with running(PLAN, echo) as rig:
        client = await rig.connect()
        for run_id in ids:
            client.writer.write(b"GET /p/s/x HTTP/1.1\r\nHost: h\r\nX-Budget-Id: %b\r\n\r\n" % run_id)
            echoed += re.findall(rb"x-budget-id: (.*)\r", await client.reader.readuntil(b"\r\n\r\n"))
    assert [dict(seen.fields)[b"x-budget-id"] for seen in rig.seen] == ids
    assert echoed == [rb"caf\xe9", rb"caf\xe8", "café".encode()]


@pytest.mark.parametrize("query", [b"caf\xe9", "café".encode()])
async def test_a_query_that_is_not_ascii_is_refused_rather_than_changed(query):
    async with running(PLAN, echo) as rig:
        client = await rig.connect()
        client.writer.write(b"GET /p/s/x?q=%b HTTP/1.1\r\nHost: h\r\n\r\n" % query)
        assert (await client.reader.readline()).startswith(b"HTTP/1.1 400") and not rig.seen


async def test_compressed_bodies_and_redirects_pass_as_they_are():
    zipped = gzip.compress(b'{"model": "m", "messages": []}')

    async def handler(peer):
        peer.send(peer.body, 307, [("content-encoding", "gzip"), ("location", "/elsewhere")])

    async with running(one_stage("openai", 50_000), handler) as rig:
        got = await (await rig.connect()).call("POST /p/s/v1/embeddings", "Content-Encoding: gzip", body=zipped)
    assert (got.status, got.body, got.header("content-encoding"), len(rig.seen)) == (307, zipped, "gzip", 1)


@pytest.mark.parametrize("size", [0, 1 << 20, 12 << 20])
async def test_bodies_of_any_size_survive_in_both_directions(size):
    payload = Random(1).randbytes(size)
    async with running(PLAN, echo) as rig:
        got = await (await rig.connect()).call("POST /p/s/x", body=payload)
    assert got.whole and got.body == payload and rig.seen[0].header("content-length") == str(size)


async def test_a_chunked_upload_flows_before_it_is_complete():
    async with running(PLAN, echo) as rig:
        client = await rig.connect()
        fields = ("Transfer-Encoding: chunked", "Content-Type: multipart/form-data; boundary=b")
        client.send("POST /p/s/x", *fields, body=b"3\r\nabc\r\n")
        await until(lambda: rig.seen and rig.seen[0].body == b"abc")
        client.writer.write(b"2\r\nde\r\n0\r\n\r\n")
        assert (await client.response()).body == b"abcde"


async def test_audio_flows_before_it_is_complete():
    heard = asyncio.Event()

    async def speaks(peer):
        peer.begin("audio/wav")
        peer.write(b"RIFF")
        await heard.wait()
        peer.write(b"rest")

    async with running(PLAN, speaks) as rig:
        client = await rig.connect()
        client.send("GET /p/s/speak")
        assert ((await client.event()).status_code, (await client.event()).data) == (200, b"RIFF")
        heard.set()
        assert (await client.response()).body == b"rest"


async def test_expect_is_answered_only_when_the_body_is_wanted():
    async with running(PLAN, echo) as rig:
        wanted, unwanted = await rig.connect(), await rig.connect()
        wanted.send("POST /p/s/x", "Expect: 100-continue", "Content-Length: 2")
        assert (await wanted.event()).status_code == 100
        wanted.writer.write(b"hi")
        assert (await wanted.response()).body == b"hi" and rig.seen[0].header("expect") is None
        unwanted.send("POST /p/nowhere/x", "Expect: 100-continue", "Content-Length: 2")
        assert (await unwanted.event()).status_code == 404


async def test_answers_with_no_body_keep_their_length_and_the_connection():
    async def handler(peer):
        if peer.method == "HEAD":
            peer.send(b"12345")
        else:
            peer.head(int(peer.target[1:]), [("content-length", 5)] if peer.target == "/304" else [])

    async with running(PLAN, handler) as rig:
        client = await rig.connect()
        results = [await client.call(line) for line in ("HEAD /p/s/x", "GET /p/s/304", "GET /p/s/204", "HEAD /p/no")]
    assert [(got.status, got.whole, got.body) for got in results] == [(s, True, b"") for s in (200, 304, 204, 404)]
    assert [got.header("content-length") for got in results[:3]] == ["5", None, None]


async def test_an_offer_of_http2_is_declined_and_its_body_kept():
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    async with running(PLAN, echo) as rig:
        client = await rig.connect()
        assert [(await client.call("POST /p/s/x", *offer, body=b"kept")).body for _ in range(2)] == [b"kept"] * 2
    assert rig.seen[0].header("upgrade") is None and rig.seen[0].header("http2-settings") is None


async def test_there_is_no_hidden_connection_limit():
    all_here = asyncio.Barrier(150)

    async def waits_for_all(peer):
        await all_here.wait()
        await answers()(peer)

    async with running(PLAN, waits_for_all) as rig:
        clients = [await rig.connect() for _ in range(all_here.parties)]
        results = await asyncio.gather(*(client.call("GET /p/s/x") for client in clients))
    assert {got.status for got in results} == {200}


@pytest.mark.parametrize("breaks_off", [False, True])
async def test_an_http_1_0_caller_gets_no_chunks_and_a_reset_if_its_stream_breaks(breaks_off):
    heard = asyncio.Event()

    async def speaks(peer):
        peer.begin("audio/wav")
        peer.write(b"RIFF")
        await heard.wait()
        peer.drop() if breaks_off else peer.write(b"rest")

    async with running(PLAN, speaks) as rig:
        client = await rig.connect()
        client.writer.write(b"GET /p/s/speak HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        head = await client.reader.readuntil(b"\r\n\r\nRIFF")
        heard.set()
        (rest,) = await asyncio.gather(client.reader.read(), return_exceptions=True)
    assert b"connection: close" in head and b"chunked" not in head
    assert isinstance(rest, ConnectionResetError) if breaks_off else rest == b"rest"


async def test_a_target_may_be_a_whole_url():
    async with running(PLAN, echo) as rig:
        got = await (await rig.connect()).call("GET http://gateway/p/s/x?y=1")
    assert (got.status, rig.seen[0].target) == (200, "/x?y=1")
