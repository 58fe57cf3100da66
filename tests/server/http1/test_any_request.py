"""Valid and invalid requests, split anywhere, are read as h11 reads them."""

import asyncio
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.bodies.upload import Upload
from gateway.core.http import headers as h
from gateway.server.caller import CallerLeft
from gateway.server.http1.connection import Connection, ConnectionLimit, Port
from gateway.server.http1.requests import RequestReader
from tests.support.messages import AMBIGUOUS, Message, Recording, damaged, messages, pieces_of, read_by_h11
from tests.support.virtual_time import VirtualLoop, pause

START = b"POST /p HTTP/1.1\r\nHost: h\r\n"
OFFER = b"PUT /a%2Fb HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
REQUESTS = messages(st.sampled_from([START, OFFER, b"GET /?q=%20&r HTTP/1.1\r\nhost:[::1]:80\r\n"]))
RNGS = st.integers(0, 1000).map(Random)


class Echo:
    """A connection whose requests are answered with their own bodies, as streams."""

    def __init__(self):
        self.requests, self.tasks = [], []
        port = Port(lambda caller: self.tasks.append(asyncio.create_task(self._echo(caller))), ConnectionLimit(id, 1))
        self.wire = Recording(Connection(port))

    async def _echo(self, caller):
        head, upload, task = caller.head, Upload(caller.head.declared_size), asyncio.current_task()
        try:
            caller.listen(upload, lambda _: task.cancel())
        except CallerLeft:
            return
        body = await upload.whole(1 << 30)
        target = f"{head.path}?{head.query}".removesuffix("?")
        self.requests.append(Message((head.method, target), h.end_to_end(head.headers), body))
        await pause(1)
        caller.begin(200, [])
        caller.write(body)
        caller.end([])
        caller.close()


def served(raw, rng):
    """The requests that reached the proxy whole, and the answers as h11 reads them."""

    async def serve():
        echo = Echo()
        for piece in pieces_of(raw, rng):
            echo.wire.deliver(piece)
            await pause(rng.choice([0, 0, 5]))
        await pause(100)
        answers, rest = [], echo.wire.written
        while rest:
            answer, rest = read_by_h11(rest, answering="GET", is_closed=True)
            answers.append(answer)
        return echo.requests, answers

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(serve())


@given(st.lists(REQUESTS, min_size=1, max_size=4), RNGS)
def test_valid_requests_are_read_as_h11_reads_them_and_answered_in_order(sent, rng):
    requests, answers = served(b"".join(sent), rng)
    assert requests == [read_by_h11(raw)[0] for raw in sent]
    assert [(answer.start, answer.body) for answer in answers] == [((200,), request.body) for request in requests]


@pytest.mark.parametrize("ending", AMBIGUOUS)
@settings(max_examples=10)
@given(before=st.lists(REQUESTS, max_size=2), rng=RNGS)
def test_ambiguous_framing_is_refused_and_nothing_behind_it_is_read(ending, before, rng):
    requests, answers = served(b"".join([*before, START, ending, START, b"\r\n"]), rng)
    assert len(requests) == len(before) and [each.start for each in answers] == [(200,)] * len(before) + [(400,)]


@pytest.mark.parametrize(
    "raw",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        b"GET /\r\n\r\n",
        b"GET /a b HTTP/1.1\r\nHost: h\r\n\r\n",
        b"\x16\x03\x01\x02\x00\r\n\r\n",
    ],
)
def test_what_h11_refuses_gets_400(raw):
    requests, answers = served(raw, Random(1))
    assert read_by_h11(raw)[0] is None and (requests, [each.start for each in answers]) == ([], [(400,)])


def test_a_damaged_request_is_refused_or_read_as_h11_reads_it():
    rng, differences = Random(1), []
    for raw in damaged(START):
        # RFC 9112 lets a parser skip empty lines in front, and more spaces in the request line. Neither is passed on.
        line, line_end, rest = raw.lstrip(b"\r\n").partition(b"\r\n")
        if served(raw, rng)[0][:1] not in ([], [read_by_h11(line.replace(b"  ", b" ") + line_end + rest)[0]]):
            differences.append(raw)
    assert differences == []


async def test_reading_pauses_behind_a_request_that_is_being_answered():
    echo, large = Echo(), START + b"Content-Length: 200000\r\n\r\n" + b"x" * 100_000
    echo.wire.deliver(START + b"\r\n" + large)
    await pause(0.5)
    assert echo.wire.is_paused
    await pause(5)
    assert not echo.wire.is_paused
    echo.wire.deliver(b"x" * 100_000)
    await pause(5)
    assert [len(request.body) for request in echo.requests] == [0, 200_000]


def test_the_tiny_chunks_of_one_read_are_kept_as_one():
    chunks = []
    events = SimpleNamespace(request_began=lambda *_, **__: None, body_grew=chunks.append)
    RequestReader(events).feed(START + b"Transfer-Encoding: chunked\r\n\r\n" + b"2\r\nab\r\n" * 1000)
    assert chunks == [b"ab" * 1000]
