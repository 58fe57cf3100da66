"""uvicorn's HTTP/1.1 connection, with the three things that a proxy needs and ASGI cannot ask for."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.server.asgi import HANG_UP

WRITE_STALL_S = 60.0


class Connection(HttpToolsProtocol):
    _stall_timer: asyncio.TimerHandle | None = None

    # 1. Ending a response so that the caller sees that it is incomplete.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[HANG_UP] = self._hang_up  # type: ignore[literal-required]

    def _hang_up(self) -> None:
        self.cycle.disconnected = True
        self.transport.close()

    # 2. Dropping a caller that has stopped reading.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = self.loop.call_later(WRITE_STALL_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_stall_timer()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()

    # 3. Declining an upgrade. Java's client offers HTTP/2 on every request, and the parser would drop its body.

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        self.send_400_response("This is not an HTTP/1.1 request that the gateway can forward. gRPC is not covered.")

    def _head_without_upgrade(self) -> bytes:
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        for name, value in self.headers:
            if name in (b"connection", b"proxy-connection"):
                value = b",".join(token for token in value.split(b",") if token.strip().lower() != b"upgrade")
            lines.append(b"%b: %b" % (name, value))
        return b"\r\n".join([*lines, b"", b""])
