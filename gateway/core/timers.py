"""Timers for deadlines. After a pause of the process they are due at once, before the event loop has looked at its
sockets. These first let it read what has arrived, which may be an answer that came in time.
"""

import asyncio
import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any

from gateway.core.clock import now

PRECISION_S = 0.001  # libuv's timers count whole milliseconds, so one may fire this much early
_LATE_S = 0.005  # chosen: a timer that is later than this was held up by a pause
_READING_TURNS, _TURN_S = 3, 0.001  # one for the socket, and two for the tasks that it wakes


class Timer:
    __slots__ = ("_handle",)

    def __init__(self, at: float, callback: Callable[[], None]) -> None:
        self._handle: asyncio.Handle = asyncio.get_running_loop().call_at(at, self._due, at, callback)

    def cancel(self) -> None:
        self._handle.cancel()

    def _due(self, at: float, callback: Callable[[], None]) -> None:
        self._after(_READING_TURNS if now() - at > _LATE_S else 0, callback)

    def _after(self, turns: int, callback: Callable[[], None]) -> None:
        if turns:
            self._handle = asyncio.get_running_loop().call_later(_TURN_S, self._after, turns - 1, callback)
        else:
            self.cancel()  # so that its handle lets go of the callback
            callback()


class Timeout:
    """Like `asyncio.timeout_at`. When it is due, `moved_to` may give a later time."""

    __slots__ = ("_at", "_moved_to", "_timeout", "_timer")

    def __init__(self, at: float, moved_to: Callable[[], float] | None = None) -> None:
        self._at, self._moved_to, self._timeout = at, moved_to, asyncio.Timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._timer = Timer(self._at, self._expire)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _expire(self) -> None:
        if self._moved_to is not None and (at := self._moved_to()) > self._at + _TURN_S:
            self._at, self._timer = at, Timer(max(at, now() + _LATE_S), self._expire)
        else:
            self._timeout.reschedule(0)


async def wait_until(at: float, future: asyncio.Future[Any]) -> None:
    """Waits for the future until `at`, without cancelling it."""
    with contextlib.suppress(TimeoutError):
        async with Timeout(at):
            await asyncio.wait([future])
