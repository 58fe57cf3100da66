"""A gRPC call whose messages flow, in one direction or in both."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import reduce

import grpc

from gateway.core import Outcome, Reply, Request, Stream, now
from gateway.core.failures import Failure, UpstreamFailed
from gateway.core.grpc import EMPTY_MESSAGE, as_headers
from gateway.core.timers import wait_until
from gateway.transport.grpc.channels import Channel
from gateway.transport.grpc.ending import Rpc, ending_of

# Only its timing shows that an answer is unary. Chosen: the status of one follows its message well within this.
_STATUS_FOLLOWS_S = 0.003
_TRUE_STATUS_S = 1.0  # chosen: it follows a failed write at once

_Next = bytes | Reply | Failure  # a message, or the end


class MessageStream(Stream):
    """Each chunk is one message. The next is taken from the upstream only when its reader asks."""

    def __init__(self, rpc: Rpc, channel: Channel, timeout_at: float, flowing: Request | None) -> None:
        """`flowing` is the request, if its messages have still to be sent."""
        self._rpc, self._channel, self._timeout_at, self._unsent = rpc, channel, timeout_at, flowing
        self._messages: AsyncIterator[bytes] = aiter(rpc)
        self._reply: Reply | None = None
        self._first: bytes | None = None
        self._receiving: asyncio.Task[_Next] | None = None
        self._sending: asyncio.Task[None] | None = None
        self._failure: Failure | None = None
        self._has_status = asyncio.get_running_loop().create_future()
        if flowing is None:
            self._has_status.set_result(None)
        else:
            rpc.add_done_callback(self._got_status)

    def as_session(self) -> Reply:
        """Returns at once. Its messages are sent only from its first `read`, by when it has won any race."""
        reply = self._flowing([])
        reply.is_session = True
        return reply

    async def as_answer(self, request: Request) -> Reply:
        """Returns at the first message, with a whole reply if that is all or if the call has failed with none."""
        try:
            self._start_sending()
            self._start_receiving()  # or a cancelled call would stay in a cycle in the library, with its request
            headers = as_headers(await self._rpc.initial_metadata())
            # A caller that is still sending may be waiting for this head.
            first = await self._peek(None if request.upload.complete else _STATUS_FOLLOWS_S)
            if isinstance(first, bytes):
                self._first, self._receiving = first, None
            ending = await self._peek(_STATUS_FOLLOWS_S) if isinstance(first, bytes) else first
            if isinstance(ending, Failure) and self._first is None:
                raise ending.copy()
        except BaseException:
            self.close()
            raise
        # As a unary call ends: OK after one message, or an error with none.
        if not (isinstance(ending, Reply) and ending.is_error == (self._first is None)):
            return self._flowing(headers)
        ending.headers, ending.body = headers, bytes(self._first or b"")
        self.close()
        return ending

    def _flowing(self, headers: list[tuple[bytes, bytes]]) -> Reply:
        self._reply = Reply(200, headers, stream=self)
        self._reply.on_close(self.close)
        return self._reply

    async def _peek(self, patience_s: float | None) -> _Next | None:
        receiving = self._start_receiving()
        await (asyncio.wait([receiving]) if patience_s is None else wait_until(now() + patience_s, receiving))
        return receiving.result() if receiving.done() else None

    async def read(self) -> bytes:
        self._start_sending()
        if (first := self._first) is not None:
            self._first = None
            return first
        receiving, self._receiving = self._receiving, None
        received = await (receiving or self._receive())
        if isinstance(received, bytes):
            return received
        if isinstance(received, Failure):
            raise received.copy()
        assert self._reply is not None
        self._reply.trailers = received.trailers
        self._reply.error_status = received.status if received.is_error else None
        if received.status >= 500:
            raise UpstreamFailed("upstream_error", f"The upstream ended with {received.status_name}.", answer=received)
        return b""

    async def _receive(self) -> _Next:
        try:
            with contextlib.suppress(StopAsyncIteration, grpc.RpcError):
                return await anext(self._messages) or EMPTY_MESSAGE
            if not self._has_status.done():
                await wait_until(now() + _TRUE_STATUS_S, self._has_status)
            return self._failure or await ending_of(self._rpc, self._channel, self._timeout_at)
        except Failure as failure:
            return failure.copy()
        except asyncio.CancelledError:  # which is also how the library reports `abort`
            if self._failure is None or _is_being_cancelled():
                raise
            return self._failure

    def _start_receiving(self) -> asyncio.Task[_Next]:
        self._receiving = self._receiving or asyncio.create_task(self._receive())
        return self._receiving

    def _start_sending(self) -> None:
        if self._unsent is not None:
            self._sending, self._unsent = asyncio.create_task(self._send(self._unsent)), None

    async def _send(self, request: Request) -> None:
        try:
            async for message in request.upload.flow():
                await self._rpc.write(reduce(lambda raw, edit: edit(raw), request.message_edits, message))
            await self._rpc.done_writing()
        except Failure as failure:
            failure.sent = True  # part of the request has gone, and cannot be sent elsewhere
            self.abort(failure.copy())
        except (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # the upstream has ended the call, and the reader learns how

    def _got_status(self, _: Rpc) -> None:
        """A write that fails makes the library report INTERNAL, before or after the upstream's own status.

        That report is passed over if it comes first. After the upstream's own, no write is left to fail.
        """
        if self._sending is None or asyncio.current_task() is not self._sending:
            if self._sending is not None:
                self._sending.cancel()
            if not self._has_status.done():
                self._has_status.set_result(None)

    def abort(self, failure: Failure) -> None:
        if not self._rpc.done():
            self._failure = failure
            self._rpc.cancel()

    def close(self, _: Outcome | None = None) -> None:
        self._rpc.cancel()
        for task in filter(None, (self._sending, self._receiving)):
            task.cancel()
        self._channel.release()
        self._reply = self._first = self._unsent = self._sending = self._receiving = None


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
