"""Reads one response from a connection's bytes. It does no I/O."""

import httptools

from gateway.core.http import headers as h
from gateway.core.http import http1, websocket

MAX_HEADERS, MAX_HEADER_BYTES = 128, 64 << 10  # memory bounds


class ResponseReader:
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, method: str, *, may_upgrade: bool = False) -> None:
        self.status = 0  # until the final head has come
        self.headers: h.Headers = []
        self.chunks: list[bytes] = []  # of the body. Its user takes them out.
        self.is_complete = False
        self.ends_with_connection = False
        self.keeps_alive = False
        self._has_no_body, self._may_upgrade = method == "HEAD", may_upgrade
        self._held_bytes = 0  # that have come since the parser last passed something on
        self.on_body = self.chunks.append  # with no Python frame, since each token comes this way
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Raises InvalidMessage. Bytes after the end of the response only make the connection unfit for reuse."""
        if self.status == 101:  # all that follows is the new protocol's, and is passed on as the body
            self.chunks.append(data)
            return
        self._held_bytes, chunk_count = self._held_bytes + len(data), len(self.chunks)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.keeps_alive = False
            if isinstance(error, httptools.HttpParserUpgrade) and self.status == 101:
                self.chunks += filter(None, [data[error.args[0] :]])
            elif not self.is_complete:
                raise http1.InvalidMessage(str(error.__context__ or error)) from None
        if len(self.chunks) > chunk_count:
            self._held_bytes = 0
            if self._has_no_body:  # the parser knows nothing of HEAD
                self.chunks.clear()
                self.keeps_alive = False
        elif self._held_bytes > MAX_HEADER_BYTES and not self.is_complete:
            raise http1.InvalidMessage("a header is too large")

    def close(self) -> None:
        """Drops the parser, which points back here."""
        del self._parser

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise http1.InvalidMessage("nothing was asked")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are dropped
            self._held_bytes = 0
            self.headers.append((name.lower(), value.rstrip()))
            if len(self.headers) > MAX_HEADERS or len(name) + len(value) > MAX_HEADER_BYTES:
                raise http1.InvalidMessage("its headers are too many or too large")

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self.headers
        status, is_chunked = parser.get_status_code(), http1.is_chunked(parser.get_http_version(), headers)
        if status == 101 and self._may_upgrade and parser.should_upgrade() and websocket.is_upgrade(headers):
            self.status, self.ends_with_connection = status, True
            self.headers, self._held_bytes = h.end_to_end(headers, h.HOP_BY_HOP | {h.CONTENT_LENGTH}), 0
            return
        if not 100 <= status <= 599 or status == 101:
            raise http1.InvalidMessage(f"its status is {status}")
        if status < 200:
            if is_chunked or h.first(headers, h.CONTENT_LENGTH) not in (None, b"0"):
                raise http1.InvalidMessage("an interim answer has a body")
            self.headers = []
            return
        self.status, self.headers, self._held_bytes = status, h.end_to_end(headers), 0
        self.is_complete = self._has_no_body = self._has_no_body or status in (204, 304)
        self.ends_with_connection = not (is_chunked or h.first(headers, h.CONTENT_LENGTH))
        self.keeps_alive = parser.should_keep_alive() and status != 500  # uvicorn then closes, without saying so

    def on_message_complete(self) -> None:
        self.is_complete = self.status >= 200
