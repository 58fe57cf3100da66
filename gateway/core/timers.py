"""Timers for deadlines. After a pause of the process they are due at once, before the event loop has looked at its
sockets. These first let it read what has arrived, which may be an answer that came in time.
"""

import asyncio
import contextlib
from collections.abc import Callable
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
    """Like `asyncio.timeout_at`, for a plain `with`. When it is due, `moved_to` may give a later time."""

    __slots__ = ("_at", "_earlier_cancels", "_has_expired", "_moved_to", "_task", "_timer")

    def __init__(self, at: float, moved_to: Callable[[], float] | None = None) -> None:
        self._at, self._moved_to, self._has_expired = at, moved_to, False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancels = task, task.cancelling()
        self._timer: Timer | asyncio.Handle = Timer(self._at, self._expire)

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        self._timer.cancel()
        if self._has_expired and self._task.uncancel() <= self._earlier_cancels and kind is asyncio.CancelledError:
            raise TimeoutError

    def _expire(self) -> None:
        if self._moved_to is not None and (at := self._moved_to()) > self._at + _TURN_S:
            self._at, self._timer = at, Timer(max(at, now() + _LATE_S), self._expire)
        else:  # in the next turn, so that a task that has just been woken takes its result first
            self._timer = self._task.get_loop().call_soon(self._cancel_task)

    def _cancel_task(self) -> None:
        self._has_expired = True
        self._task.cancel()


async def wait_until(at: float, future: asyncio.Future[Any]) -> None:
    """Waits for the future until `at`, without cancelling it."""
    with contextlib.suppress(TimeoutError), Timeout(at):
        await asyncio.wait([future])
