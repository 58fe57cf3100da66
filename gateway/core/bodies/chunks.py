"""Large bodies, left in the pieces in which they came. Joining 30 MB would hold up every other call's deadline."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import accumulate
from typing import TypeVar

from gateway.core.clock import now

T = TypeVar("T")

_SLICE_BYTES = 16 << 10  # the slowest work on one, scanning nothing but brackets, takes about 5 ms
_TURN_S = 0.001  # chosen: the resolution of the event loop's timers


class Chunks:
    """A list of byte strings that has a length and slices like `bytes`, but without copying."""

    def __init__(self, parts: Iterable[bytes | memoryview]) -> None:
        self.parts = [part for part in parts if part]
        self._starts = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)

    def __getitem__(self, span: slice) -> "Chunks":
        start, stop, _ = span.indices(len(self))
        if start >= stop:
            return Chunks([])
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop) - 1
        parts = self.parts[first : last + 1]
        parts[-1] = memoryview(parts[-1])[: stop - self._starts[last]]
        parts[0] = memoryview(parts[0])[start - self._starts[first] :]
        return Chunks(parts)


Data = bytes | Chunks


def chained(*pieces: Data) -> Data:
    """Concatenate the pieces, into plain bytes if all of them are plain bytes."""
    if all(isinstance(piece, bytes) for piece in pieces):
        return b"".join(map(bytes, pieces))
    return Chunks(part for piece in pieces for part in _parts(piece))


def slices(data: Data) -> Iterator[bytes]:
    """Yield all of `data`, in slices that are each quick to work on."""
    for part in _parts(data):
        for start in range(0, len(part), _SLICE_BYTES):
            yield bytes(part[start : start + _SLICE_BYTES])


async def paced(steps: Iterable[T]) -> AsyncIterator[T]:
    """Iterate over the steps of long work, and yield to the event loop about once a millisecond."""
    turn_began = now()
    for step in steps:
        yield step
        if now() - turn_began > _TURN_S:
            await asyncio.sleep(0)
            turn_began = now()


def _parts(data: Data) -> list[bytes | memoryview]:
    return [data] if isinstance(data, bytes) else data.parts
