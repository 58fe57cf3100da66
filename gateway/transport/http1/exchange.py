"""One request and its response, on one connection."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from gateway.core import Outcome, Reply, Stream
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.http import http1
from gateway.core.reply import Sink
from gateway.transport.http1.connection import Connection
from gateway.transport.http1.response import ResponseReader

_LINGER_S = 0.25  # chosen: for the end of the body to follow the last event
_READ_AHEAD_BYTES = 64 << 10  # a memory bound, on a stream whose caller is slow

Pieces = AsyncIterator[bytes | memoryview]


class Exchange(Stream):
    """Sends a request, and is then the stream of its reply."""

    def __init__(
        self, connection: Connection, response: ResponseReader, keep: Callable[[Connection], None] | None
    ) -> None:
        """`keep` gets the connection afterwards, if it can be used again."""
        self._connection: Connection | None = connection
        self._response, self._keep = response, keep
        self._loop = asyncio.get_running_loop()
        self._uploading: asyncio.Task[None] | None = None
        self._reader: asyncio.Future[None] | None = None  # while someone waits for the response's next part
        self._sink: Sink | None = None
        self._unread_bytes = 0
        self._failure: Failure | None = None
        connection.user = self

    async def send(self, start: Sequence[bytes], rest: Pieces | None = None) -> Reply:
        """Sends these framed bytes, and returns at the response's head. What has not come by then is the stream."""
        connection, response = self._connection, self._response
        try:
            if connection is None or not connection.is_open:
                self.closed(tidily=False)
            else:
                connection.transport.writelines(start)
                self._uploading = None if rest is None else self._loop.create_task(upload(connection, rest))
            while not response.status:
                await self._arrival()
        except BaseException:
            self._drop()
            raise
        if response.is_complete:
            return Reply(response.status, response.headers, b"".join(response.chunks))
        reply = Reply(response.status, response.headers, stream=self)
        reply.on_close(self._close)
        return reply

    async def read(self) -> bytes:
        chunks = self._response.chunks
        while not (chunks or self._response.is_complete):
            await self._arrival()
        data = b"".join(chunks)
        chunks.clear()
        self._read_on()
        return data

    def bypass(self, sink: Sink) -> None:
        self._sink = sink

    def abort(self, failure: Failure) -> None:
        if not self._response.is_complete:
            self._response.chunks.clear()
            self._fail(failure)

    def received(self, data: bytes) -> None:
        response, reader, sink = self._response, self._reader, self._sink
        try:
            response.feed(data)
        except http1.InvalidMessage as error:
            invalid = UpstreamFailed("upstream_invalid", f"The upstream's answer is not valid HTTP ({error}).")
            self._fail(_broke_off() if response.status else invalid)
            return
        chunks, is_awaited = response.chunks, reader is not None and not reader.done()
        while is_awaited and chunks and sink is not None and sink(chunks[0]):
            del chunks[0]
        if response.is_complete:
            self._release()
        elif not is_awaited and self._connection is not None:
            self._unread_bytes += len(data)
            if self._unread_bytes > _READ_AHEAD_BYTES:
                self._connection.transport.pause_reading()
        if chunks or response.is_complete or sink is None:
            self._wake()

    def closed(self, *, tidily: bool) -> None:
        response = self._response
        if not response.status:
            self._fail(UpstreamFailed("upstream_closed", "The upstream closed the connection with no answer."))
        elif tidily and response.ends_with_connection:
            response.is_complete = True
            self._drop()
            self._wake()
        else:
            self._fail(_broke_off())

    def _arrival(self) -> asyncio.Future[None]:
        if self._failure is not None:
            raise self._failure.copy()
        self._read_on()
        self._reader = self._loop.create_future()
        return self._reader

    def _wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and not reader.done():
            reader.set_result(None)

    def _read_on(self) -> None:
        if self._unread_bytes > _READ_AHEAD_BYTES and self._connection is not None and self._connection.is_open:
            self._connection.transport.resume_reading()
        self._unread_bytes = 0

    def _fail(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        self._drop()
        self._wake()

    def _close(self, outcome: Outcome) -> None:
        self._sink = None
        if outcome is Outcome.OK and self._connection is not None:
            # The last event usually comes just before the body's end, which frees the connection for reuse.
            self._loop.call_later(_LINGER_S, self.abort, _broke_off())
        else:
            self.abort(_broke_off())

    def _release(self) -> None:
        connection, is_uploading = self._connection, self._uploading is not None and not self._uploading.done()
        if connection is None or is_uploading or connection.transport.get_write_buffer_size():
            self._drop()
            return
        self._read_on()
        self._detach(connection)
        if self._keep is not None and self._response.keeps_alive:
            self._keep(connection)
        else:
            connection.transport.close()

    def _drop(self) -> None:
        """Closes the connection at once. A tidy close would wait for a stalled upstream to read all of the upload."""
        if self._uploading is not None:
            self._uploading.cancel()
        if (connection := self._connection) is not None:
            self._detach(connection)
            connection.transport.abort()

    def _detach(self, connection: Connection) -> None:
        self._connection = self._uploading = connection.user = None
        self._response.close()


async def upload(connection: Connection, pieces: Pieces) -> None:
    async for piece in pieces:
        if not connection.is_open:
            return
        connection.transport.write(piece)
        await asyncio.sleep(0)  # or a body that is here already would go out in one turn of the loop
        await connection.writable.wait()


def _broke_off() -> Failure:
    return UpstreamFailed("upstream_broke_off", "The upstream broke off its answer.")
