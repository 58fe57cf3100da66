"""A WebSocket to an upstream: its handshake, and then bytes in both directions."""

import asyncio
from collections.abc import AsyncIterator

from gateway.core import Outcome, Reply, Request
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.http import websocket
from gateway.core.reply import Sink
from gateway.transport.http1.connection import Connection
from gateway.transport.http1.exchange import Exchange, upload
from gateway.transport.http1.response import ResponseReader


class WebSocket(Exchange):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, ResponseReader("GET", may_upgrade=True), None)
        self._read_frames, self._sent_frames = websocket.Frames(), websocket.Frames()
        self._unsent: Upload | None = None
        self._has_caller_left = self._has_said_why = False

    async def open(self, head: bytes, request: Request) -> Reply:
        """The caller's bytes are sent only from the first `read`, by when this attempt has won any race."""
        reply = await self.send([head])
        if reply.status == 101:
            if reply.stream is None:  # it has closed already, and what it said is read like any other
                reply = Reply(101, reply.headers, stream=self)
            reply.is_session, self._unsent = True, request.upload
            reply.on_close(self._end)
        return reply

    async def read(self) -> bytes:
        if self._response.status != 101:
            return await super().read()
        if self._unsent is not None and self._connection is not None:
            self._uploading, self._unsent = asyncio.create_task(self._send_on(self._connection, self._unsent)), None
        try:
            data = await super().read()
        except Failure as failure:
            return self._ending(failure.copy())
        self._read_frames.feed(data)
        return data or self._ending(UpstreamFailed("upstream_broke_off", "The upstream broke off the session."))

    def _ending(self, failure: Failure) -> bytes:
        """Unless either side has ended the session, first a closing frame if one can be put in, and then `failure`."""
        if self._has_said_why:
            raise failure.copy()
        if self._read_frames.has_closed or self._sent_frames.has_closed or self._has_caller_left:
            return b""
        if not self._read_frames.is_between_frames:
            raise failure.copy()
        self._has_said_why = True
        return websocket.close_frame(failure)

    async def _send_on(self, connection: Connection, callers: Upload) -> None:
        await upload(connection, self._followed(callers))
        self._has_caller_left, transport = callers.complete, connection.transport
        # Only the sending side is closed: a reset would make the upstream lose what it has not read yet.
        if connection.is_open and transport.can_write_eof():
            transport.write_eof()
        elif not self._sent_frames.has_closed:
            transport.close()

    async def _followed(self, callers: Upload) -> AsyncIterator[bytes]:
        async for data in callers.flow():
            self._sent_frames.feed(data)
            yield data

    def bypass(self, sink: Sink) -> None:
        """Every chunk is read, to follow its frames."""

    def _end(self, _: Outcome) -> None:
        self._unsent = None
        self._drop()
