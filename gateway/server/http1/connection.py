"""A caller's connection. Its requests are answered one at a time, in order, and it bounds what they may cost."""

import asyncio
import contextlib
import socket
import struct
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from gateway.core import Outcome, now
from gateway.core.http import headers as h
from gateway.core.http import http1
from gateway.server.caller import WRITE_STALL_S, ConnectionLimit, Head, Peer, Serve
from gateway.server.hosting import KEEP_ALIVE_S
from gateway.server.http1.exchange import Exchange, response_head
from gateway.server.http1.requests import MAX_HEAD_BYTES, HeadTooLarge, RequestReader
from gateway.server.http1.websocket import WebSocketExchange

MAX_PIPELINED = 64  # a memory bound

_READ_AHEAD_BYTES = 64 << 10  # a memory bound, on requests that the proxy has not taken up yet
# Closing with unread bytes resets a connection, and the caller might never read its answer. Chosen: time to read it.
_LINGER_S = 0.5
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_STATUSES = {"too_many_connections": 503, "head_too_large": 431, "too_many_pipelined": 429, "not_http": 400}


class _TooManyPipelined(http1.InvalidMessage):
    pass


@dataclass(slots=True, eq=False)
class Port:
    """What the connections of one port share."""

    serve: Serve
    limit: ConnectionLimit
    stage_port: int | None = None
    connections: set["Connection"] = field(default_factory=set)
    is_retiring: bool = False  # each connection closes after its next answer


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, port: Port) -> None:
        self._port, self._loop = port, asyncio.get_running_loop()
        self.has_room, self._got_room = True, asyncio.Event()
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._arriving: Exchange | None = None  # the one whose body is being read
        self._takes_requests = True
        self._refusal = b""  # sent after the answers to the requests before it
        self._read_ahead_bytes = 0
        self._idle_since = now()
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        port, limit, self._transport = self._port, self._port.limit, transport
        address = (transport.get_extra_info("peername") or ["unknown"])[0]
        self._peer = Peer(address, "https" if transport.get_extra_info("sslcontext") else "http", port.stage_port)
        self._reader, self._timer = RequestReader(self), self._loop.call_later(KEEP_ALIVE_S, self._check_idle)
        port.connections.add(self)
        limit.open += 1
        if limit.open > limit.most:
            self._refuse("too_many_connections", limit.cause)

    def connection_lost(self, error: Exception | None) -> None:
        self._port.connections.discard(self)
        self._port.limit.open -= 1
        self._timer.cancel()
        self._cancel_stall_timer()
        self._reader.close()
        self._drop_exchanges()

    # Reading

    def data_received(self, data: bytes) -> None:
        if not self._takes_requests:
            return
        try:
            self._reader.feed(data)
        except HeadTooLarge:
            self._refuse("head_too_large", f"The request's line and headers are larger than {MAX_HEAD_BYTES >> 10} KB.")
        except _TooManyPipelined:
            self._refuse("too_many_pipelined", f"More than {MAX_PIPELINED} requests are waiting on one connection.")
        except http1.InvalidMessage as error:
            cause = f"This is not an HTTP/1.1 request that the gateway can forward ({error}). gRPC needs a grpc_port."
            self._refuse("not_http", cause)
        if self._exchanges and self._exchanges[-1].is_waiting:
            self._read_ahead_bytes += len(data)
        if max(self._read_ahead_bytes, len(data)) > _READ_AHEAD_BYTES:
            # A fast upload is paused for one turn too, or uvloop would read 8 MB of it before any timer could fire.
            self._transport.pause_reading()
            self._loop.call_soon(self._resume_reading)

    def eof_received(self) -> None:
        self._close()

    def read_on(self, exchange: Exchange) -> None:
        """Reads again if it had paused, and no other request is waiting behind this one."""
        if not self._exchanges or exchange is self._exchanges[-1]:
            was_paused, self._read_ahead_bytes = self._read_ahead_bytes > _READ_AHEAD_BYTES, 0
            if was_paused:
                self._resume_reading()

    def _resume_reading(self) -> None:
        if self._read_ahead_bytes <= _READ_AHEAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()

    def request_began(self, head: Head, *, keeps_alive: bool) -> None:
        self._take(Exchange(self, head, self._peer, keeps_alive=keeps_alive))

    def websocket_began(self, head: Head) -> None:
        self._take(WebSocketExchange(self, head, self._peer))

    def _take(self, exchange: Exchange) -> None:
        if len(self._exchanges) > MAX_PIPELINED:
            raise _TooManyPipelined
        if self._takes_requests:
            self._arriving = exchange
            self._exchanges.append(exchange)
            if len(self._exchanges) == 1:
                self._port.serve(exchange)

    def body_grew(self, chunk: bytes) -> None:
        if self._arriving is not None:
            self._arriving.add(chunk, last=False)
        if self._arriving is not None and self._arriving.is_read and not self._exchanges:  # a session's closing frame
            self._close()

    def request_ended(self) -> None:
        exchange, self._arriving = self._arriving, None
        if exchange is not None:
            exchange.add(b"", last=True)
            self._takes_requests = exchange.keeps_alive
            if not (exchange.keeps_alive or self._exchanges):  # it had its answer before it had sent all
                self._close()

    def _refuse(self, reason: str, cause: str) -> None:
        if not self._takes_requests:
            return
        broken, self._arriving, self._takes_requests = self._arriving, None, False
        self._port.limit.count_refusal(reason)
        if broken is not None and broken.has_begun:  # a refusal would land inside its answer
            self._hang_up(broken)
            return
        if broken is not None:
            self._exchanges.remove(broken)
            broken.leave()
        self._refusal = _refusal(_STATUSES[reason], cause.encode())
        if not self._exchanges:
            self._send_refusal()

    def _send_refusal(self) -> None:
        self.send(self._refusal)
        self._close_within(_LINGER_S)

    # Writing

    @property
    def is_retiring(self) -> bool:
        return self._port.is_retiring

    def send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def stop_sending(self) -> None:
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def answered(self, exchange: Exchange) -> None:
        self._exchanges.popleft()
        self._idle_since = now()
        self.read_on(exchange)
        if not exchange.has_ended:
            self._hang_up(exchange)
        elif not (exchange.keeps_alive or exchange.is_read):
            self._close_within(exchange.linger_s)
        elif not exchange.keeps_alive:
            self._close()
        elif self._exchanges:
            self._port.serve(self._exchanges[0])
        elif self._refusal:
            self._send_refusal()

    def pause_writing(self) -> None:
        self.has_room = False
        self._got_room.clear()
        self._start_stall_timer()

    async def room(self) -> None:
        if not self.has_room:
            await self._got_room.wait()

    def _make_room(self) -> None:
        self.has_room = True
        self._got_room.set()

    def resume_writing(self) -> None:
        self._make_room()
        if not self._transport.is_closing():
            self._cancel_stall_timer()

    # Closing

    def close_when_idle(self) -> None:
        if self._exchanges:
            self._exchanges[0].keeps_alive = False
        else:
            self._close()

    def _check_idle(self) -> None:
        """An unfinished head counts as idle. The timer is moved only when it fires, not for every request."""
        left_s = KEEP_ALIVE_S if self._exchanges else self._idle_since + KEEP_ALIVE_S - now()
        if left_s > 0:
            self._timer = self._loop.call_later(left_s, self._check_idle)
        else:
            self._close()

    def _hang_up(self, exchange: Exchange) -> None:
        """Closes so that the caller can tell that its answer is incomplete."""
        if exchange.has_begun and not (exchange.has_ended or exchange.shows_its_end or self._transport.is_closing()):
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._transport.abort()
        self._close()

    def _close_within(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._close)

    def _close(self) -> None:
        self._drop_exchanges()
        if not self._transport.is_closing():
            self._start_stall_timer()  # a transport waits for its last bytes to leave, however long that takes
            if self._peer.scheme == "https" and not self._transport.get_write_buffer_size():
                # Or TLS would wait 30 s for the caller's own goodbye, which one with an idle connection never sends.
                with contextlib.suppress(OSError), self._transport.get_extra_info("socket").dup() as duplicate:
                    duplicate.shutdown(socket.SHUT_RD)
            self._transport.close()

    def _drop_exchanges(self) -> None:
        self._takes_requests, self._arriving = False, None
        while self._exchanges:
            self._exchanges.pop().leave()
        self._make_room()

    def _start_stall_timer(self) -> None:
        self._stall_timer = self._stall_timer or self._loop.call_later(WRITE_STALL_S, self._transport.abort)

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
            self._stall_timer = None


def _refusal(status: int, cause: bytes) -> bytes:
    headers = [(h.CONTENT_TYPE, b"text/plain"), (h.CONTENT_LENGTH, b"%d" % len(cause)), http1.CLOSE]
    if status == 503:
        headers += [(h.OUTCOME, Outcome.SHED.encode()), (b"retry-after", b"1")]
    else:
        headers.append((h.OUTCOME, Outcome.REJECTED.encode()))
    return response_head(status, headers) + cause
