"""Counts the bytes of requests and answers that calls keep in memory, against one limit for all of them."""

import math
from dataclasses import dataclass

from gateway.core.failures import Shed

# A request and its answer may each always have this much, so that large bodies cannot starve the usual ones.
FREE_BYTES = 64 << 10  # chosen: more than a usual prompt or answer


@dataclass(slots=True, eq=False)
class Buffers:
    limit_bytes: float = math.inf
    held_bytes: int = 0


class BufferUsage:
    """The share of the buffer limit that one call's request, or its answers, hold."""

    __slots__ = ("_buffers", "_is_for_answers", "_size")

    def __init__(self, buffers: Buffers | None = None, *, is_for_answers: bool = False) -> None:
        self._buffers, self._is_for_answers, self._size = buffers, is_for_answers, 0

    @property
    def limit_bytes(self) -> float:
        return math.inf if self._buffers is None else self._buffers.limit_bytes

    def check(self, size: int) -> None:
        """Raise Shed unless there is room for `size` more bytes."""
        buffers = self._buffers
        if buffers is not None and self._size + size > FREE_BYTES and buffers.held_bytes + size > buffers.limit_bytes:
            held = f"{buffers.held_bytes / (1 << 20):.0f} MB of requests and answers"
            # At once, or all that grow in this turn of the loop would be refused with it.
            self._give_back(buffers)
            this = "the upstream's answer" if self._is_for_answers else "this"
            cause = f"The gateway holds {held}, and limits.buffer_mb leaves no room for {this}."
            raise Shed("buffers_full", cause, None if self._is_for_answers else 1, sent=self._is_for_answers)

    def grow(self, size: int) -> None:
        """Count `size` more bytes, or raise Shed if there is no room for them."""
        if self._buffers is not None:
            self.check(size)
            self._buffers.held_bytes += size
            self._size += size

    def shrink(self, size: int) -> None:
        """Stop counting `size` bytes that have been passed on."""
        if self._buffers is not None:
            size = min(size, self._size)
            self._buffers.held_bytes -= size
            self._size -= size

    def release(self) -> None:
        """Free these bytes and stop counting, since a request that others share may outlive its first caller."""
        if self._buffers is not None:
            self._give_back(self._buffers)
            self._buffers = None

    def _give_back(self, buffers: Buffers) -> None:
        buffers.held_bytes -= self._size
        self._size = 0
