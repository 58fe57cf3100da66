"""A WebSocket to an upstream: its handshake, and then bytes in both directions."""

import asyncio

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
        self._frames = websocket.Frames()  # of those that have been read
        self._unsent: Upload | None = None
        self._reply: Reply | None = None
        self._has_caller_left = False

    async def open(self, head: bytes, request: Request) -> Reply:
        """The caller's bytes are sent only from the first `read`, by when this attempt has won any race."""
        reply = await self.send([head])
        if reply.status == 101:
            if reply.stream is None:  # it has closed already, and what it said is read like any other
                reply = Reply(101, reply.headers, stream=self)
            reply.is_session, self._reply, self._unsent = True, reply, request.upload
            reply.on_close(self._end)
        return reply

    async def read(self) -> bytes:
        if self._reply is None:
            return await super().read()
        if self._unsent is not None and self._connection is not None:
            self._uploading, self._unsent = asyncio.create_task(self._send_on(self._connection, self._unsent)), None
        try:
            if data := await super().read():
                self._frames.feed(data)
                return data
            if not (self._frames.has_closed or self._has_caller_left):
                self._failure = UpstreamFailed("upstream_broke_off", "The upstream broke off the session.")
        except Failure:
            pass
        return self._ending(self._reply)

    def _ending(self, reply: Reply) -> bytes:
        """After a failure, first a closing frame if one can be put in, and then the failure itself."""
        failure, frames = self._failure, self._frames
        if self._has_caller_left and not frames.has_closed:
            reply.outcome = Outcome.CANCELLED
        elif failure is not None and not frames.has_closed:
            if not frames.is_between_frames:
                raise failure.copy()
            self._reply, self._response.is_complete = None, False
            return websocket.close_frame(failure)
        return b""

    async def _send_on(self, connection: Connection, callers: Upload) -> None:
        try:
            await upload(connection, callers.flow())
        except Failure as failure:
            self.abort(failure.copy())
        else:
            self._has_caller_left = callers.complete
            connection.transport.close()  # after what it has sent

    def bypass(self, sink: Sink) -> None:
        """Every chunk is read, to follow its frames."""

    def _end(self, _: Outcome) -> None:
        self._reply = self._unsent = None
        self._drop()
