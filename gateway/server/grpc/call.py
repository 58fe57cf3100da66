"""One gRPC call from a caller, as raw bytes. On the wire, a call of any kind is a stream in both directions."""

import asyncio
from collections import deque
from typing import Any

import grpc

from gateway.core import Reply, WireProtocol, now
from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.live_upload import LiveUpload
from gateway.core.bodies.upload import Upload
from gateway.core.grpc import Code, as_headers, as_metadata, code_in, message_in, status_trailers
from gateway.core.http import headers as h
from gateway.core.timers import Timeout
from gateway.server.caller import WRITE_STALL_S, Caller, CallerLeft, Head, Interrupt, Peer

Context = grpc.aio.ServicerContext[bytes, bytes]

_STATUS_CODES = {Code(each.value[0]): each for each in grpc.StatusCode}
_UNFINISHED = status_trailers(Code.UNAVAILABLE, "The gateway could not finish the answer.")


class GrpcCall(Caller):
    wire = WireProtocol.GRPC

    def __init__(self, method: str, context: Context, peer: Peer) -> None:
        super().__init__(Head("POST", method, "", "2", as_headers(context.invocation_metadata()), None), peer)
        if (timeout_s := context.time_remaining()) is not None:
            self.leaves_at = now() + timeout_s
        self._context, self._has_left = context, False
        self._task = asyncio.current_task()  # the library's, which it cancels when the caller leaves
        self._interrupt: Interrupt | None = None
        self._unsent: deque[h.Headers | bytes] = deque()  # the head, and then messages
        self._trailers: h.Headers | None = None
        self._has_more, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()

    async def send_answer(self) -> None:
        """Runs in the library's task for this call."""
        try:
            while self._unsent or self._trailers is None:
                if self._unsent:
                    await self._send(self._unsent.popleft())
                else:
                    self._has_room.set()
                    self._has_more.clear()
                    await self._has_more.wait()
            set_status(self._context, self._trailers)
        except (TimeoutError, grpc.aio.BaseError):  # it has stopped reading, or has left
            set_status(self._context, _UNFINISHED)
        finally:
            self._has_left, interrupt, self._interrupt = True, self._interrupt, None
            self._task = None
            self._unsent.clear()
            self._has_room.set()
            if interrupt is not None:
                interrupt(CallerLeft())

    async def _send(self, part: h.Headers | bytes) -> None:
        if isinstance(part, list):
            await self._context.send_initial_metadata(as_metadata(part))
            return
        with Timeout(now() + WRITE_STALL_S):
            await self._context.write(bytes(part))

    def new_upload(self, max_bytes: float, buffer_usage: BufferUsage) -> Upload:
        return LiveUpload(self._receive, max_bytes, buffer_usage)

    async def _receive(self) -> bytes | None:
        try:
            message: Any = await self._context.read()
            if message is not grpc.aio.EOF:
                return bytes(message)
            # The library reports a cancelled call as an end first, which would make half a stream pass for whole.
            # It has cancelled its task by the time that it answers another read.
            await self._context.read()
        except grpc.aio.BaseError:  # the call has ended
            self._task = None
        if self._task is None or self._task.cancelling():
            await asyncio.Future()  # until the interruption ends the call
        return None

    def listen(self, upload: Upload, interrupt: Interrupt) -> None:
        if self._has_left:
            raise CallerLeft
        self._interrupt = interrupt

    def answer(self, reply: Reply, headers: h.Headers) -> None:
        self.begin(reply.status, headers)
        if not reply.is_error:
            self._queue(reply.body)
        self.end(reply.trailers)

    def begin(self, status: int, headers: h.Headers) -> None:
        self._queue(headers)

    def write(self, chunk: bytes) -> None:
        if chunk:
            self._queue(chunk)

    def _queue(self, part: h.Headers | bytes) -> None:
        if not self._has_left:
            self._unsent.append(part)
            self._has_room.clear()
            self._has_more.set()

    def offer(self, chunk: bytes) -> bool:
        return False

    def end(self, trailers: h.Headers) -> None:
        self._trailers, self._interrupt = trailers, None
        self._has_more.set()

    def break_off(self, trailers: h.Headers) -> None:
        self.end(trailers)

    @property
    def has_room(self) -> bool:
        return self._has_room.is_set()

    async def room(self) -> None:
        await self._has_room.wait()

    def close(self) -> None:
        if self._trailers is None:
            self.end(_UNFINISHED)


def set_status(context: Context, trailers: h.Headers) -> None:
    context.set_code(_STATUS_CODES[code_in(trailers)])
    context.set_details(message_in(trailers))
    context.set_trailing_metadata(as_metadata(trailers))
