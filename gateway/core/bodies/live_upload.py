"""What a caller goes on sending while its call lasts: gRPC's messages, or a WebSocket's bytes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.upload import Upload
from gateway.core.clock import now
from gateway.core.failures import Failure, too_large
from gateway.core.timers import wait_until

Receive = Callable[[], Awaitable[bytes | None]]  # gives the next piece, or None at the end


class LiveUpload(Upload):
    """A piece is taken from the caller only when it can be sent on, and is not kept. The size limit is for each."""

    def __init__(self, receive: Receive, max_bytes: float, buffer_usage: BufferUsage) -> None:
        super().__init__(None, max_bytes, buffer_usage)
        self._receive, self._is_receiving = receive, False
        self._unsent: deque[bytes] = deque()
        self._looking_ahead: asyncio.Task[Failure | None] | None = None

    @property
    def is_awaited(self) -> bool:
        """Not while the upstream has still to connect, or to take the last piece."""
        return self._is_receiving

    async def only_piece(self, patience_s: float | None) -> bytes | None:
        """Returns the first piece if the end follows within `patience_s`, or at once if that is None.

        Otherwise it returns None, and `flow` still has every piece. Raises Failure past a limit.
        """
        await self._take()
        if patience_s is None:
            self.complete = True
        elif not self.complete:
            self._looking_ahead = asyncio.create_task(self._look_ahead())
            await wait_until(now() + patience_s, self._looking_ahead)
        return self._unsent[0] if self.complete and len(self._unsent) == 1 else None

    async def flow(self) -> AsyncIterator[bytes]:
        """Yields each piece, once. Raises Failure past a limit."""
        while self._unsent or self._looking_ahead or not self.complete:
            if self._unsent:
                size = len(self._unsent[0])
                yield self._unsent.popleft()
                self._buffer_usage.shrink(size)
            elif self._looking_ahead is None:
                await self._take()
            elif (failure := await self._looking_ahead) is not None:
                raise failure.copy()
            else:
                self._looking_ahead = None

    def forget(self) -> None:
        self._unsent.clear()
        if self._looking_ahead is not None:
            self._looking_ahead.cancel()

    async def _take(self) -> None:
        self._is_receiving = True
        piece, self._is_receiving = await self._receive(), False
        if piece is None:
            self.complete, self.ended_at = True, now()
            return
        if len(piece) > self._max_bytes:
            raise too_large(self._max_bytes)
        self._buffer_usage.grow(len(piece))
        self._unsent.append(piece)
        self.size, self.last_grew_at = self.size + len(piece), now()

    async def _look_ahead(self) -> Failure | None:
        try:
            await self._take()
        except Failure as failure:
            return failure.copy()
        return None
