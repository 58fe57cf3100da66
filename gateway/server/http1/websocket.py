"""A caller's WebSocket. To its connection it is a request whose body, the caller's frames, has no end."""

import asyncio

from gateway.core import WireProtocol
from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.live_upload import LiveUpload
from gateway.core.bodies.upload import Upload
from gateway.core.http import headers as h
from gateway.core.http import websocket
from gateway.server.caller import WRITE_STALL_S, CallerLeft, Head, Interrupt, Peer
from gateway.server.http1.exchange import Exchange, Wire, response_head

_LAST_FRAMES_S = 5.0  # chosen: for an upstream to take in what a caller sent before it left


class WebSocketExchange(Exchange):
    wire = WireProtocol.WEBSOCKET

    def __init__(self, wire: Wire, head: Head, peer: Peer) -> None:
        super().__init__(wire, head, peer, keeps_alive=False)
        self._arrived, self._is_open = asyncio.Event(), False
        self._frames = websocket.Frames()  # the caller's
        self._giving_up: asyncio.TimerHandle | None = None

    def new_upload(self, max_bytes: float, buffer_usage: BufferUsage) -> Upload:
        return LiveUpload(self._receive, float("inf"), BufferUsage())  # its connection bounds what is read ahead

    def listen(self, upload: Upload, interrupt: Interrupt) -> None:
        if self.has_left:
            raise CallerLeft
        self._interrupt = interrupt

    def add(self, chunk: bytes, *, last: bool) -> None:
        self._frames.feed(chunk)
        super().add(chunk, last=self._frames.has_closed)
        self._arrived.set()

    async def _receive(self) -> bytes | None:
        while not (self._early_chunks or self.has_left):
            self._arrived.clear()
            await self._arrived.wait()
        data, self._early_chunks = b"".join(self._early_chunks or ()), []
        self._wire.read_on(self)
        return data or None

    def leave(self) -> None:
        if self._is_open and self._interrupt is not None:  # usually the upstream ends it first, on its last frames
            self._giving_up = asyncio.get_running_loop().call_later(_LAST_FRAMES_S, self._interrupt, CallerLeft())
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
        if self.has_left and not self.is_read:
            raise CallerLeft
        super().end(trailers)
        if self._is_open:  # until its own closing frame, it may be sending while it reads what is left
            self.linger_s = WRITE_STALL_S

    def close(self) -> None:
        if self._giving_up is not None:
            self._giving_up.cancel()
        if self._is_open:
            self.has_ended = True  # its frames show whether it is complete, and a reset might lose the last of them
            self._wire.stop_sending()
        super().close()
