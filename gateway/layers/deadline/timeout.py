"""Stops an upstream that would overrun the deadline, or that stalls before or between tokens."""

import math

from gateway.core.call import Call, Service
from gateway.core.clock import now
from gateway.core.failures import Failure, Fault, TimedOut, upload_stalled
from gateway.core.reply import Reply
from gateway.core.timers import Timeout, Timer
from gateway.plan.compile import Timeouts

_TIMER_PRECISION_S = 0.001


def timeout(inner: Service, timeouts: Timeouts) -> Service:
    async def timed(call: Call) -> Reply:
        sent_at = now()
        if not call.has_time(sent_at):
            raise TimedOut(
                "no_time_left", "No time was left, so the upstream was not called.", Fault.CALLER, sent=False
            )
        watchdog = _Watchdog(call, timeouts, sent_at)
        try:
            async with Timeout(watchdog.due_at(), None if call.pauses is None else watchdog.due_at):
                reply = await inner(call)
        except TimeoutError:
            raise watchdog.failure() from None
        if reply.stream is not None:
            watchdog.guard(reply)
        return reply

    return timed


class _Watchdog:
    """Wraps a reply's stream. Its one timer is moved only when it fires, not for every token."""

    def __init__(self, call: Call, timeouts: Timeouts, sent_at: float) -> None:
        self._call = call
        self._timeouts = timeouts
        self._sent_at = sent_at
        self._begun_at: float | None = None
        self._quiet_since = sent_at
        self._unread_since: float | None = None  # a caller that reads slowly is not an idle upstream
        self._timer: Timer | None = None
        self._timer_at = math.inf

    def due_at(self) -> float:
        return self.next_limit()[0]

    def next_limit(self) -> tuple[float, str]:
        timeouts, pauses = self._timeouts, self._call.pauses
        paused_s = 0 if pauses is None else pauses.between(self._call.trace.started_at, now())
        deadline = self._call.deadline_at + paused_s, "deadline"
        if self._begun_at is None:
            wait_s = math.inf if self._call.hides_first_token else timeouts.first_token_s
            return min(deadline, (self._sent_at + wait_s, "first_token_ms"))
        quiet_since = self._quiet_since if self._unread_since is None else now()
        end = (self._begun_at + timeouts.stream_s, "stream_ms") if timeouts.until_first_token else deadline
        return min(end, (quiet_since + timeouts.idle_s, "idle_ms"))

    def failure(self) -> TimedOut:
        if not self._call.upload.complete:
            return upload_stalled(self._call.upload.size)
        timeouts, limit = self._timeouts, self.next_limit()[1]
        causes = {
            "deadline": "The upstream did not " + ("begin" if timeouts.until_first_token else "finish") + " in time.",
            "first_token_ms": f"No first token came within first_token_ms ({timeouts.first_token_s * 1000:g} ms).",
            "idle_ms": f"The upstream was silent for longer than idle_ms ({timeouts.idle_s * 1000:g} ms).",
            "stream_ms": f"The stream went on for longer than stream_ms ({timeouts.stream_s * 1000:g} ms).",
        }
        return TimedOut(f"{limit.removesuffix('_ms')}_exceeded", causes[limit])

    def guard(self, reply: Reply) -> None:
        assert reply.stream is not None
        self._stream, reply.stream = reply.stream, self
        self._any_byte_is_progress = not reply.has_events
        reply.progress = self._progress
        self._arm()
        reply.on_close(lambda _: self._disarm())

    async def read(self) -> bytes:
        if self._unread_since is not None:
            self._quiet_since += now() - max(self._unread_since, self._quiet_since)
            self._unread_since = None
        chunk = await self._stream.read()
        self._unread_since = now()
        if chunk and self._any_byte_is_progress:
            self._progress()
        return chunk

    def abort(self, failure: Failure) -> None:
        self._stream.abort(failure)

    def _progress(self) -> None:
        self._quiet_since = now()
        if self._begun_at is None:
            self._begun_at = self._quiet_since
            if self._timer is not None and self.due_at() < self._timer_at:
                self._disarm()
                self._arm()

    def _arm(self) -> None:
        self._timer_at = self.due_at()
        self._timer = Timer(self._timer_at, self._check)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer = None
        if now() < self.due_at() - _TIMER_PRECISION_S:
            self._arm()
        else:
            self.abort(self.failure())
