"""A caller's WebSocket. To its connection it is a request whose body, the caller's frames, has no end."""

import asyncio

from gateway.core import WireProtocol
from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.live_upload import LiveUpload
from gateway.core.bodies.upload import Upload
from gateway.core.http import headers as h
from gateway.core.http import websocket
from gateway.server.caller import CallerLeft, Head, Interrupt, Peer
from gateway.server.http1.exchange import Exchange, Wire, response_head


class WebSocketExchange(Exchange):
    wire = WireProtocol.WEBSOCKET

    def __init__(self, wire: Wire, head: Head, peer: Peer) -> None:
        super().__init__(wire, head, peer, keeps_alive=False)
        self._arrived, self._is_open = asyncio.Event(), False

    def new_upload(self, max_bytes: float, buffer_usage: BufferUsage) -> Upload:
        return LiveUpload(self._receive, float("inf"), BufferUsage())  # its connection bounds what is read ahead

    def listen(self, upload: Upload, interrupt: Interrupt) -> None:
        if self.has_left:
            raise CallerLeft
        self._interrupt = interrupt

    def add(self, chunk: bytes, *, last: bool) -> None:
        super().add(chunk, last=last)
        self._arrived.set()

    async def _receive(self) -> bytes | None:
        while not (self._early_chunks or self.has_left):
            self._arrived.clear()
            await self._arrived.wait()
        data, self._early_chunks = b"".join(self._early_chunks or ()), []
        self._wire.read_on(self)
        return data or None

    def leave(self) -> None:
        if self._is_open:  # its last frames must still reach the upstream, and their end then ends the call
            self._interrupt = None
        super().leave()
        self._arrived.set()

    def begin(self, status: int, headers: h.Headers) -> None:
        if status != 101:
            super().begin(status, headers)
            return
        self._is_open = self.has_begun = True
        self._wire.send(response_head(status, websocket.UPGRADE + headers))

    def end(self, trailers: h.Headers) -> None:
        super().end(trailers)
        self.is_read |= self._is_open  # so that the connection closes at once, as a client waits for it to

    def close(self) -> None:
        if self._is_open and not self.has_ended:
            self.has_ended = True  # its frames show whether it is complete, and a reset might lose the last of them
            self._wire.stop_sending()
        super().close()
