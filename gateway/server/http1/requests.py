"""Reads the requests of one connection from its bytes. It does no I/O."""

from typing import Protocol

import httptools

from gateway.core.http import headers as h
from gateway.core.http import http1, websocket
from gateway.server.caller import Head

MAX_HEAD_BYTES = 64 << 10  # a memory bound


class HeadTooLarge(http1.InvalidMessage):
    pass


class RequestEvents(Protocol):
    def request_began(self, head: Head, *, keeps_alive: bool) -> None: ...

    def websocket_began(self, head: Head) -> None: ...

    def body_grew(self, chunk: bytes) -> None: ...

    def request_ended(self) -> None: ...


class RequestReader:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, events: RequestEvents) -> None:
        self._events, self._parser = events, httptools.HttpRequestParser(self)
        self._target, self._headers = b"", h.Headers()
        self._chunks: list[bytes] = []  # of a body, joined for each read, since tiny ones would cost much memory
        self._head_bytes = 0  # that the parser has passed on, of this head or of trailers
        self._held_bytes = 0  # that have come since it last passed on a head or part of a body
        self._is_websocket = False  # all that follows its handshake is passed on as its body

    def feed(self, data: bytes) -> None:
        """Raises InvalidMessage, after which the connection's other bytes mean nothing."""
        while data and not self._is_websocket:
            self._held_bytes += len(data)
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = (b"" if self._is_websocket else self._decline_upgrade()) + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError as error:
                raise http1.InvalidMessage(str(error)) from None
        if data:
            self.on_body(data)
        self._pass_on_body()
        if self._held_bytes > MAX_HEAD_BYTES:
            raise HeadTooLarge

    def close(self) -> None:
        """Drops the links that point back here."""
        del self._parser, self._events

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + len(b": \r\n")
        self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if self._head_bytes + len(self._target) > MAX_HEAD_BYTES:
            raise HeadTooLarge
        if parser.should_upgrade() and not self._is_handshake():
            return
        version, hosts = parser.get_http_version(), len(h.every(headers, b"host"))
        size = None if http1.is_chunked(version, headers) else int(h.first(headers, h.CONTENT_LENGTH) or 0)
        if hosts > 1 or (not hosts and version == "1.1"):
            raise http1.InvalidMessage("it needs exactly one Host")
        try:
            url = httptools.parse_url(self._target)
        except httptools.HttpParserInvalidURLError:
            raise http1.InvalidMessage("its target is not a URL") from None
        path, query = (url.path or b"/").decode("latin-1"), (url.query or b"").decode("latin-1")
        self._headers, self._held_bytes = [], 0
        head = Head(parser.get_method().decode(), path, query, version, headers, size)
        if parser.should_upgrade():
            self._is_websocket = True
            self._events.websocket_began(head)
        else:
            self._events.request_began(head, keeps_alive=version == "1.1" and parser.should_keep_alive())

    def _is_handshake(self) -> bool:
        parser, headers = self._parser, self._headers
        has_body = h.first(headers, http1.CHUNKED[0]) is not None or int(h.first(headers, h.CONTENT_LENGTH) or 0)
        is_get = (parser.get_method(), parser.get_http_version()) == (b"GET", "1.1")
        return is_get and not has_body and websocket.is_upgrade(headers)

    def on_body(self, chunk: bytes) -> None:
        self._held_bytes = 0
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._target, self._headers, self._head_bytes = b"", [], 0  # trailers are dropped
            self._pass_on_body()
            self._events.request_ended()

    def _pass_on_body(self) -> None:
        if self._chunks:
            chunks, self._chunks = self._chunks, []
            self._events.body_grew(b"".join(chunks))

    def _decline_upgrade(self) -> bytes:
        """Returns the head without its offer, to be read again.

        Java's client offers HTTP/2 on every request, and the parser takes what follows such a head for HTTP/2.
        """
        method, version = self._parser.get_method(), self._parser.get_http_version()
        if method == b"CONNECT":
            raise http1.InvalidMessage("it asks for a tunnel")
        headers = [
            (name, _without_upgrade(value) if name in (b"connection", b"proxy-connection") else value)
            for name, value in self._headers
        ]
        head = http1.head(b"%b %b HTTP/%b" % (method, self._target, version.encode()), headers)
        self._parser = httptools.HttpRequestParser(self)
        self._target, self._headers, self._head_bytes, self._held_bytes = b"", [], 0, 0
        return head


def _without_upgrade(tokens: bytes) -> bytes:
    return b",".join(token for token in tokens.split(b",") if b"upgrade" not in token.lower())
