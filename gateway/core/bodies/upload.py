"""A request body as it arrives. It is kept, so that reading it never hides the caller leaving."""

import asyncio
import math
from collections.abc import AsyncIterator

from gateway.core.bodies.buffers import BufferUsage
from gateway.core.bodies.chunks import Chunks
from gateway.core.clock import now
from gateway.core.failures import too_large


class Upload:
    ended_at = -math.inf  # kept only for a live one, whose end may come long after its last piece

    def __init__(
        self, declared_size: int | None, max_bytes: float = math.inf, buffer_usage: BufferUsage | None = None
    ) -> None:
        self.declared_size = declared_size  # None when chunked
        self.size = self.decompressed_size = 0
        self._max_bytes, self._buffer_usage = max_bytes, buffer_usage or BufferUsage()
        self.complete = declared_size == 0
        self.last_grew_at = -math.inf
        self._chunks: list[bytes] = []
        self._grew: asyncio.Event | None = None  # most bodies come with their head, and nobody waits

    @property
    def content_size(self) -> int:
        """The body's size: decompressed if it has been, and as declared while it is still arriving."""
        return self.decompressed_size or self.declared_size or self.size

    @property
    def is_awaited(self) -> bool:
        """Whether the call is waiting for its caller."""
        return not self.complete

    def add(self, chunk: bytes, *, last: bool) -> None:
        """Append a chunk. Raises Failure if the body is then past a limit."""
        if self.size + len(chunk) > self._max_bytes:
            raise too_large(self._max_bytes)
        if chunk:
            self._buffer_usage.grow(len(chunk))
            self._chunks.append(chunk)
            self.size += len(chunk)
        self.complete, self.last_grew_at = last, now()
        if self._grew is not None:
            self._grew.set()

    def count_decompressed(self, size: int) -> None:
        """Count decompressed bytes against the same limits as the body. Raises Failure past one."""
        if self.decompressed_size + size > self._max_bytes:
            raise too_large(self._max_bytes, when_decompressed=True)
        self._buffer_usage.grow(size)
        self.decompressed_size += size

    async def whole(self, limit: int) -> bytes | None:
        """Wait for the whole body, or return None as soon as it is known to be larger than `limit`."""
        while max(self.size, self.declared_size or 0) <= limit:
            if self.complete:
                self._chunks = [body] if (body := b"".join(self._chunks)) else []  # so that it is not kept twice
                return body
            await self._growth()
        return None

    async def all_chunks(self) -> Chunks:
        while not self.complete:
            await self._growth()
        return Chunks(self._chunks)

    async def flow(self) -> AsyncIterator[bytes]:
        """Yield every chunk from the start, each as soon as it has arrived."""
        chunks, sent = self._chunks, 0
        while sent < len(chunks) or not self.complete:
            if sent < len(chunks):
                yield chunks[sent]
                sent += 1
            else:
                await self._growth()

    def forget(self) -> None:
        """Drop the body after its call. A running `flow` keeps its own list, so it never ends short."""
        self._chunks = []

    async def _growth(self) -> None:
        self._grew = self._grew or asyncio.Event()
        self._grew.clear()
        await self._grew.wait()
