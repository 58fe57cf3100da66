"""One request on a caller's connection, and its answer."""

from http.client import responses
from typing import Protocol

from gateway.core import Reply
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure
from gateway.core.http import headers as h
from gateway.core.http import http1
from gateway.server.caller import Caller, CallerLeft, Head, Interrupt, Peer
from gateway.server.response import BODILESS

_STATUS_LINES = {status: f"HTTP/1.1 {status} {responses.get(status, '')}".encode() for status in range(101, 600)}
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


def response_head(status: int, headers: h.Headers) -> bytes:
    return http1.head(_STATUS_LINES[status], headers)


class Wire(Protocol):
    """What an exchange needs of its connection."""

    has_room: bool

    @property
    def is_retiring(self) -> bool: ...

    async def room(self) -> None: ...

    def send(self, data: bytes) -> None: ...

    def stop_sending(self) -> None: ...

    def read_on(self, exchange: "Exchange") -> None: ...

    def answered(self, exchange: "Exchange") -> None: ...


class Exchange(Caller):
    linger_s = 2.0  # chosen: for a caller that is still sending to read its answer, before its connection closes

    def __init__(self, wire: Wire, head: Head, peer: Peer, *, keeps_alive: bool) -> None:
        super().__init__(head, peer)
        self._wire, self.keeps_alive = wire, keeps_alive
        self.is_read = False  # all of the request has arrived
        self.has_begun = self.has_ended = False  # its answer
        self.has_left = False
        self._early_chunks: list[bytes] | None = []  # of the body, until the proxy listens
        self._upload: Upload | None = None
        self._interrupt: Interrupt | None = None
        self._is_chunked = False
        self._length: int | None = None  # that a stream's head states

    @property
    def is_waiting(self) -> bool:
        """Whether its body is kept here, uncounted, because the proxy does not listen yet."""
        return self._early_chunks is not None

    def add(self, chunk: bytes, *, last: bool) -> None:
        self.is_read = last
        if self._early_chunks is not None:
            if chunk:
                self._early_chunks.append(chunk)
        elif self._upload is not None:
            try:
                self._upload.add(chunk, last=last)
            except Failure as failure:
                self._stop(failure.copy())

    def leave(self) -> None:
        self.has_left = True
        self._stop(CallerLeft())

    def _stop(self, cause: Failure | CallerLeft) -> None:
        interrupt, self._interrupt, self._upload = self._interrupt, None, None
        if interrupt is not None:
            interrupt(cause)

    def listen(self, upload: Upload, interrupt: Interrupt) -> None:
        if self.has_left:
            raise CallerLeft
        early_chunks, self._early_chunks = self._early_chunks or (), None
        self._wire.read_on(self)
        upload.add(b"".join(early_chunks), last=self.is_read)
        self._upload, self._interrupt = upload, interrupt
        if not self.is_read and self._expects_continue:
            self._wire.send(_CONTINUE)

    @property
    def _expects_continue(self) -> bool:
        return self.head.version == "1.1" and (h.first(self.head.headers, b"expect") or b"").lower() == b"100-continue"

    def answer(self, reply: Reply, headers: h.Headers) -> None:
        self.keeps_alive &= self.is_read
        has_no_body = self.head.method == "HEAD" or reply.status in BODILESS
        self._send_head(reply.status, headers, b"" if has_no_body else reply.body)
        self.has_ended = True

    def begin(self, status: int, headers: h.Headers) -> None:
        if (length := h.first(headers, h.CONTENT_LENGTH)) is not None:
            self._length = int(length)
        elif self.head.version == "1.1":  # for HTTP/1.0, the end of the connection is the end of the body
            self._is_chunked, headers = True, [*headers, http1.CHUNKED]
        self._send_head(status, headers, b"")

    def _send_head(self, status: int, headers: h.Headers, body: bytes) -> None:
        self.keeps_alive &= not self._wire.is_retiring
        head = response_head(status, headers if self.keeps_alive else [*headers, http1.CLOSE])
        self.has_begun = True
        if not self.has_left:
            self._wire.send(head + body)

    def write(self, chunk: bytes) -> None:
        self.sent_bytes, self.last_sent = self.sent_bytes + len(chunk), chunk
        if self._length is not None and self.sent_bytes > self._length:  # the rest would pass for the next answer
            raise ValueError("An answer is longer than its Content-Length.")
        if chunk:
            self._wire.send(http1.chunk(chunk) if self._is_chunked else chunk)

    def offer(self, chunk: bytes) -> bool:
        if not (self._is_chunked and self._wire.has_room):  # other framing is rare, and is left to `write`
            return False
        self.sent_bytes, self.last_sent = self.sent_bytes + len(chunk), chunk
        self._wire.send(http1.chunk(chunk))
        return True

    def end(self, trailers: h.Headers) -> None:
        self.has_ended = self._length in (None, self.sent_bytes)
        if self._is_chunked:
            self._wire.send(http1.LAST_CHUNK)

    @property
    def shows_its_end(self) -> bool:
        """Whether the answer's framing lets the caller tell a part from the whole."""
        return self._is_chunked or self._length is not None

    @property
    def has_room(self) -> bool:
        return self._wire.has_room

    async def room(self) -> None:
        await self._wire.room()

    def close(self) -> None:
        self._early_chunks = self._upload = self._interrupt = None
        if not self.has_left:
            self._wire.answered(self)
