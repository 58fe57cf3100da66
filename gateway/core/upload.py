"""A request body as it arrives. It is kept, so that reading it never hides the caller leaving."""

import asyncio
import math
from collections.abc import AsyncIterator

from gateway.core.clock import now


class Upload:
    def __init__(self, declared_size: int | None) -> None:
        self.declared_size = declared_size  # None when chunked
        self.size = 0
        self.complete = declared_size == 0
        self.last_grew_at = -math.inf
        self._chunks: list[bytes] = []
        self._grew: asyncio.Event | None = None  # most bodies come with their head, and nobody waits

    def add(self, chunk: bytes, *, last: bool) -> None:
        if chunk:
            self._chunks.append(chunk)
            self.size += len(chunk)
        self.complete, self.last_grew_at = last, now()
        if self._grew is not None:
            self._grew.set()

    async def whole(self, limit: int) -> bytes | None:
        """Wait for all of it; None as soon as it is known to be larger than `limit`."""
        while max(self.size, self.declared_size or 0) <= limit:
            if self.complete:
                return b"".join(self._chunks)
            await self._growth()
        return None

    async def all_chunks(self) -> list[bytes]:
        while not self.complete:
            await self._growth()
        return self._chunks

    async def flow(self) -> AsyncIterator[bytes]:
        """Every chunk from the start, each as soon as it is here."""
        chunks, sent = self._chunks, 0
        while sent < len(chunks) or not self.complete:
            if sent < len(chunks):
                yield chunks[sent]
                sent += 1
            else:
                await self._growth()

    def forget(self) -> None:
        """Once its call has ended. A flow under way keeps its own list, so it cannot pass a part off as the whole."""
        self._chunks = []

    async def _growth(self) -> None:
        self._grew = self._grew or asyncio.Event()
        self._grew.clear()
        await self._grew.wait()
