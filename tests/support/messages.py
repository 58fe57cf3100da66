"""HTTP/1.1 messages to test parsers with, what h11 makes of them, and a transport that needs no socket."""

import asyncio
from itertools import product
from typing import NamedTuple

import h11
from hypothesis import strategies as st

from gateway.core.http import headers as h

_NAMES = st.sampled_from([b"Accept", b"x-tag", b"X-TAG", b"Cookie", b"a", b"x_y.z!"])
_VALUES = st.sampled_from([b"", b"v", b"two  words", b"a\tb", b"caf\xc3\xa9", b"\xff", b"a:b", b"chunked", b"5"])
_SPACES = st.sampled_from([b"", b" ", b"  ", b"\t"])
_LINES = st.builds(lambda *parts: b"%b:%b%b%b\r\n" % parts, _NAMES, _SPACES, _VALUES, _SPACES)
_PIECES = st.lists(
    st.sampled_from([b"x", b"\r\n", b"0\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256))]), max_size=4
)

# Each is the end of a head, and a body. Parsers differ on these, so they are refused even where h11 takes them.
AMBIGUOUS = [
    b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    b"Content-Length: 2\r\nContent-Length: 2\r\n\r\nab",
    b"Content-Length: 2, 2\r\n\r\nab",
    b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
    b"Transfer-Encoding:\r\nContent-Length: 2\r\n\r\nab",
    b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    b"Transfer-Encoding: identity\r\n\r\nab",
    b"Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
    b"Content-Length: +2\r\n\r\nab",
    b"Content-Length: 0x2\r\n\r\nab",
    b"Content-Length:\r\n\r\n",
    b"X-Tag: a\nContent-Length: 2\r\n\r\nab",
    b"X-Tag: a\rContent-Length: 2\r\n\r\nab",
    b"X-Tag: a\r\n Content-Length: 2\r\n\r\nab",
    b"X-Tag: a\x00\r\nContent-Length: 2\r\n\r\nab",
    b"Content-Length: 2\r\n\nab",
    b"Transfer-Encoding: chunked\r\n\r\n2\nab\r\n0\r\n\r\n",
    b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\n0\r\n\r\n",
    b"Transfer-Encoding: chunked\r\n\r\n2;\nx\r\nab\r\n0\r\n\r\n",
    b"Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n",
]


class Message(NamedTuple):
    start: tuple  # a request's method and target, or a response's status
    headers: list  # end to end
    body: bytes


@st.composite
def messages(draw, start_lines, *, may_have_body=True):
    head = draw(start_lines) + b"".join(draw(st.lists(_LINES, max_size=4)))
    pieces = draw(_PIECES) if may_have_body else []
    if not (may_have_body and draw(st.booleans())):
        return head + b"Content-Length: %d\r\n\r\n%b" % (len(body := b"".join(pieces)), body)
    size_line = draw(st.sampled_from([b"%x\r\n", b"%04X\r\n", b"%x;name=value\r\n"]))
    chunks = b"".join(size_line % len(piece) + piece + b"\r\n" for piece in pieces)
    coding, trailer = draw(st.sampled_from([b"chunked", b"Chunked"])), draw(st.sampled_from([b"", b"X-Late: 1\r\n"]))
    return head + b"Transfer-Encoding: %b\r\n\r\n%b0\r\n%b\r\n" % (coding, chunks, trailer)


def damaged(start):
    """Messages that begin so, in every form with one byte replaced, added or lost."""
    with_length = start + b"X-Tag: a b\r\nContent-Length: 2\r\n\r\nab"
    in_chunks = start + b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nab\r\n0\r\nX-Late: 1\r\n\r\n"
    for raw in (with_length, in_chunks):
        for at, lost, added in product(
            range(len(raw)), (0, 1), (b"", b"\r", b"\n", b" ", b":", b"0", b"\x00", b"\xff")
        ):
            yield raw[:at] + added + raw[at + lost :]


def pieces_of(raw, rng):
    cuts = sorted(rng.sample(range(1, len(raw)), min(rng.choice([0, 1, 5, len(raw)]), len(raw) - 1)))
    return [raw[start:end] for start, end in zip([0, *cuts], [*cuts, len(raw)], strict=True)]


def read_by_h11(raw, *, answering=None, is_closed=False):
    """The first request in `raw`, or the response to the method `answering`, and the bytes after it.

    The message is None if it is invalid or incomplete.
    """
    parser, body = h11.Connection(h11.CLIENT if answering else h11.SERVER), b""
    if answering:
        parser.send(h11.Request(method=answering, target="/", headers=[("host", "h")]))
        parser.send(h11.EndOfMessage())
    parser.receive_data(raw)
    if is_closed:
        parser.receive_data(b"")
    try:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.Request | h11.Response):
                head = event
            elif not isinstance(event, h11.InformationalResponse):
                return None, b""
    except h11.RemoteProtocolError:
        return None, b""
    start = (head.status_code,) if answering else (head.method.decode(), head.target.decode())
    return Message(start, h.end_to_end(list(head.headers)), body), parser.trailing_data[0]


class Recording:
    """An asyncio transport that keeps what is written."""

    def __init__(self, protocol):
        self.written, self.is_paused, self._protocol, self._is_closing = b"", False, protocol, False
        protocol.connection_made(self)

    def deliver(self, data):
        if not self._is_closing:
            self._protocol.data_received(data)

    def write(self, data):
        self.written += data

    def writelines(self, pieces):
        self.write(b"".join(pieces))

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._is_closing

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def get_extra_info(self, _name):
        return None

    def get_write_buffer_size(self):
        return 0
