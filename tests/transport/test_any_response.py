"""Valid and invalid responses, split anywhere, are read as h11 reads them."""

import asyncio
import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.failures import Failure
from gateway.transport.http1.connection import Connection
from gateway.transport.http1.exchange import Exchange
from gateway.transport.http1.response import ResponseReader
from tests.support.messages import AMBIGUOUS, Message, Recording, damaged, messages, pieces_of, read_by_h11
from tests.support.virtual_time import VirtualLoop, pause

START = b"HTTP/1.1 200 OK\r\n"
HINTS = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
RESPONSES = messages(st.sampled_from([START, HINTS + START, b"HTTP/1.1 404 \r\n", b"HTTP/1.1 599\r\n"]))
RNGS = st.integers(0, 1000).map(Random)


async def read(exchange, *, bypasses=False):
    chunks = []
    try:
        reply = await exchange.send(())
        if reply.stream is not None and bypasses:
            reply.stream.bypass(lambda chunk: len(chunk) % 2 and not chunks.append(chunk))
        while reply.stream is not None and (chunk := await reply.stream.read()):
            chunks.append(chunk)
    except Failure as failure:
        return failure.code
    return Message((reply.status,), reply.headers, reply.body + b"".join(chunks))


def received(raw, rng, method="GET"):
    """The response or the failure's code, and whether the connection could be used again before its server closed."""

    async def receive():
        wire, kept = Recording(connection := Connection()), []
        reading = asyncio.create_task(
            read(Exchange(connection, ResponseReader(method), kept.append), bypasses=rng.random() < 0.5)
        )
        await pause(1)
        for piece in pieces_of(raw, rng):
            wire.deliver(piece)
            if rng.random() < 0.5:
                await pause(1)
        is_reusable = bool(kept) and connection.is_open
        connection.eof_received()
        return await reading, is_reusable

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(receive())


@given(RESPONSES, RNGS)
def test_a_valid_response_is_read_as_h11_reads_it(raw, rng):
    assert received(raw, rng) == (read_by_h11(raw, answering="GET")[0], True)


@pytest.mark.parametrize(
    ("method", "raw", "is_reusable"),
    [
        ("HEAD", START + b"Content-Length: 5\r\n\r\n", True),
        ("HEAD", START + b"Transfer-Encoding: chunked\r\n\r\n", True),
        ("HEAD", START + b"Content-Length: 5\r\n\r\nwrong", False),
        ("GET", b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", True),
        ("GET", b"HTTP/1.1 204 No Content\r\n\r\n", True),
        ("GET", START + b"\r\nto the end", False),
        ("GET", b"HTTP/1.0 200 OK\r\nContent-Length: 1\r\n\r\nx", False),
        ("GET", START + b"Connection: close\r\nContent-Length: 1\r\n\r\nx", False),
        ("GET", START + b"Upgrade: h2\r\nConnection: Upgrade\r\nContent-Length: 1\r\n\r\nx", True),
        ("GET", START + b"Content-Length: 1\r\n\r\nx" + START + b"Content-Length: 1\r\n\r\ny", False),
        ("GET", START + b"Content-Length: 1\r\n\r\nxy", False),
    ],
)
@settings(max_examples=10)
@given(rng=RNGS)
def test_a_connection_is_kept_only_if_its_response_has_a_clear_end(method, raw, is_reusable, rng):
    assert received(raw, rng, method) == (read_by_h11(raw, answering=method, is_closed=True)[0], is_reusable)


@pytest.mark.parametrize("ending", AMBIGUOUS)
@settings(max_examples=10)
@given(rng=RNGS)
def test_ambiguous_framing_is_refused(ending, rng):
    assert received(START + ending, rng) in (("upstream_invalid", False), ("upstream_broke_off", False))


def test_a_damaged_response_is_refused_or_read_as_h11_reads_it():
    rng, differences = Random(1), []
    for raw in damaged(START):
        response, _ = received(raw, rng)
        plain = re.sub(rb"(HTTP/1.1 \d{3} )[^\r\n]*", rb"\1", raw.lstrip(b"\r\n"))  # no reason phrase is passed on
        if not isinstance(response, str) and response != read_by_h11(plain, answering="GET", is_closed=True)[0]:
            differences.append(raw)
    assert differences == []


@pytest.mark.parametrize("head", [b"x: y\r\n" * 129, b"x: " + b"y" * 70_000 + b"\r\n", b"x" * 70_000])
def test_a_head_past_the_limits_is_refused(head):
    assert received(START + head + b"\r\n", Random(2)) == ("upstream_invalid", False)


async def test_reading_pauses_while_nobody_takes_the_body():
    wire = Recording(connection := Connection())
    sending = asyncio.create_task(Exchange(connection, ResponseReader("GET"), None).send(()))
    await pause(1)
    wire.deliver(START + b"\r\n")
    stream = (await sending).stream
    wire.deliver(b"x" * 100_000)
    assert wire.is_paused
    assert len(await stream.read()) == 100_000 and not wire.is_paused
