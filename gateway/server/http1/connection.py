"""uvicorn's HTTP/1.1 connection, with what a proxy needs and ASGI cannot ask for."""

import asyncio
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.server.http1.asgi import HANG_UP, ON_LEAVE

WRITE_STALL_S = 60.0  # as nginx's send_timeout
MAX_HEAD_BYTES = 64 << 10  # a memory bound
MAX_PIPELINED = 64  # a memory bound

_REFUSAL = b"HTTP/1.1 %b\r\ncontent-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n%b\r\n%b"
_SHED, _REJECTED = b"x-budget-outcome: shed\r\nretry-after: 1\r\n", b"x-budget-outcome: rejected\r\n"
_REFUSALS = {
    "too_many_connections": (b"503 Service Unavailable", _SHED),
    "head_too_large": (b"431 Request Header Fields Too Large", _REJECTED),
    "too_many_pipelined": (b"429 Too Many Requests", _REJECTED),
    "not_http": (b"400 Bad Request", _REJECTED),
}
_LINGER_S = 0.5  # chosen: for a refused caller to read why


@dataclass(slots=True)
class Connections:
    """What the connections of all ports share."""

    count_refusal: Callable[[str], None]
    most: int = 0
    open: int = 0


class Connection(HttpToolsProtocol):
    _stall_timer: asyncio.TimerHandle | None = None
    _on_leave: Callable[[], None] | None = None
    _answering: RequestResponseCycle | None = None  # uvicorn's `cycle` is the last request, which may still be waiting
    _head_bytes = 0  # that have come since the last part of a body; trailers count too
    _is_refused = False

    def __init__(self, all_connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._all = all_connections

    # 1. Limits on what a caller can make the gateway keep before any call has begun.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # uvicorn waits for ever for a first request, and for any head that has begun.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        self._all.open += 1
        if self._all.open > self._all.most:
            cause = f"The gateway has {self._all.most} connections, the plan's limits.max_connections."
            self._refuse("too_many_connections", cause)

    def _refuse_head(self) -> None:
        self._refuse("head_too_large", f"The request's line and headers are larger than {MAX_HEAD_BYTES >> 10} KB.")

    def _refuse(self, reason: str, cause: str) -> None:
        if self._is_refused:
            return
        self._is_refused = True
        self._all.count_refusal(reason)
        call = None if self._answering is None or self._answering.response_complete else self._answering
        if call is not None and (call.response_started or not call.more_body):
            self.transport.abort()  # it would land inside another request's answer, or be taken for it
            return
        status, headers = _REFUSALS[reason]
        self.transport.write(_REFUSAL % (status, len(cause), headers, cause.encode()))
        if call is not None:
            self._hang_up()
        else:  # closing with unread bytes resets the connection, and the caller might never read the answer
            self.loop.call_later(_LINGER_S, self._close)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_refused:
            super().on_body(body)

    # 2. Ending a response so that the caller sees that it is incomplete.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[HANG_UP] = self._hang_up  # type: ignore[literal-required]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _hang_up(self) -> None:
        if self._answering is not None:
            self._answering.disconnected = True
            self._close()

    # 3. Noticing a caller that has left, or has stopped reading.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_stall_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.transport.is_closing():
            self._cancel_stall_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.transport.is_closing():
            self._close()

    def eof_received(self) -> None:
        self._close()

    def timeout_keep_alive_handler(self) -> None:
        self._close()

    def _close(self) -> None:
        """A transport waits for its last bytes to leave, however long that takes."""
        if not self.transport.is_closing():
            self.transport.close()
        if self.parser is not None:  # or it is lost already
            self._start_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all.open -= 1
        self._cancel_stall_timer()
        self._unset_keepalive_if_required()
        if self._answering is not None and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
        if self._on_leave is not None:
            self._on_leave()
        self.scope = self.cycle = self._answering = None  # type: ignore[assignment]  # they point back here

    def _call_on_leave(self, callback: Callable[[], None] | None) -> None:
        self._on_leave = callback

    def _start_stall_timer(self) -> None:
        self._stall_timer = self._stall_timer or self.loop.call_later(WRITE_STALL_S, self.transport.abort)

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
            self._stall_timer = None

    # 4. Declining an upgrade. Java's client offers HTTP/2 on every request, and the parser would drop its body.

    def on_headers_complete(self) -> None:
        may_be_large, self._head_bytes = self._head_bytes > MAX_HEAD_BYTES, 0
        if self._is_refused or self.parser.should_upgrade():
            return
        if may_be_large and len(self._head_without_upgrade()) > MAX_HEAD_BYTES:
            self._refuse_head()
        elif len(self.pipeline) >= MAX_PIPELINED:
            self._refuse("too_many_pipelined", "Too many requests are waiting on one connection.")
        else:
            self._unset_keepalive_if_required()
            super().on_headers_complete()
            self.cycle.transport = _HeadWithBody(self.cycle)  # type: ignore[assignment]
            self.headers = []  # uvicorn would add trailers to the request's headers

    def on_message_complete(self) -> None:
        if not (self._is_refused or self.parser.should_upgrade()):
            super().on_message_complete()
            self.scope[ON_LEAVE] = self._call_on_leave  # type: ignore[literal-required]

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data and not self._is_refused:
            try:
                self.parser.feed_data(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self._refuse_head()
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse_garbage()
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser, self._head_bytes = httptools.HttpRequestParser(self), len(data)
            except httptools.HttpParserError:
                self._refuse_garbage()

    def _refuse_garbage(self) -> None:
        self._refuse("not_http", "This is not an HTTP/1.1 request that the gateway can forward. gRPC is not covered.")

    def _head_without_upgrade(self) -> bytes:
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        for name, value in self.headers:
            if name in (b"connection", b"proxy-connection"):
                value = b",".join(token for token in value.split(b",") if token.strip().lower() != b"upgrade")
            lines.append(b"%b: %b" % (name, value))
        return b"\r\n".join([*lines, b"", b""])


class _HeadWithBody:
    """Stands in for a response's transport until its head can leave with the start of its body, as one packet."""

    __slots__ = ("_cycle", "_head", "_transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._head = weakref.proxy(cycle), cycle.transport, b""

    def write(self, data: bytes) -> None:
        cycle = self._cycle
        if not cycle.response_started or cycle.scope["method"] == "HEAD":
            self._transport.write(data)
        elif not self._head:
            self._head = data
        else:
            cycle.transport = self._transport
            self._transport.writelines((self._head, data))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
