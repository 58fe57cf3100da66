"""Stops an upstream that would overrun the deadline, or that stalls before or between tokens."""

import math

from gateway.core import Call, Reply, Service, Stream, WireProtocol, now
from gateway.core.failures import DeadlineExceeded, Failure, Fault, Stalled, TimedOut, upload_stalled
from gateway.core.reply import Sink
from gateway.core.timers import PRECISION_S, Timeout, Timer
from gateway.layers.site import Site, Traffic
from gateway.plan.compile import Timeouts

_NO_TIME_LEFT = "No time was left, so the upstream was not called."


def timeout(site: Site) -> Service:
    inner, timeouts = site.inner(), site.stage.timeouts if site.traffic is Traffic.ENFORCED else Timeouts()

    async def timed(call: Call) -> Reply:
        sent_at = now()
        if not call.context.has_time(sent_at):
            raise TimedOut("no_time_left", _NO_TIME_LEFT, Fault.CALLER, sent=False)
        watchdog = _Watchdog(call, timeouts, sent_at)
        try:
            with Timeout(watchdog.due_at(), watchdog.due_at if call.context.paused_between else None):
                reply = await inner(call)
        except TimeoutError:
            raise watchdog.failure() from None
        if reply.is_session:
            _SessionWatchdog(call, site.stage.session_timeouts[call.context.wire], now()).guard(reply)
        elif reply.stream is not None:
            watchdog.guard(reply)
        return reply

    return inner if site.stage.observed and site.traffic is not Traffic.HEALTH else timed


class _Watchdog(Stream):
    """Wraps a reply's stream. Its one timer is moved only when it fires, not for every token."""

    def __init__(self, call: Call, timeouts: Timeouts, sent_at: float) -> None:
        self._context, self._upload = call.context, call.request.upload
        self._hides_first_token = call.attempt.output.is_whole_text
        self._timeouts, self._sent_at = timeouts, sent_at
        self._begun_at: float | None = None
        self._quiet_since = sent_at
        self._unread_since: float | None = None  # a caller that reads slowly is not an idle upstream
        self._timer: Timer | None = None
        self._timer_at = math.inf

    def due_at(self) -> float:
        return self.next_limit()[0]

    def next_limit(self) -> tuple[float, str]:
        timeouts, context = self._timeouts, self._context
        paused_s = context.paused_between(context.started_at, now()) if context.paused_between else 0
        deadline = context.deadline_at + paused_s, "deadline"
        if self._begun_at is None:
            wait_s = math.inf if self._hides_first_token else timeouts.first_token_s
            return min(deadline, (self._sent_at + wait_s, "first_token_ms"))
        quiet_since = self._quiet_since if self._unread_since is None else now()
        begun_at = context.continued_from or self._begun_at
        end = (begun_at + timeouts.stream_s, "stream_ms") if timeouts.until_first_token else deadline
        return min(end, (quiet_since + timeouts.idle_s, "idle_ms"))

    def failure(self) -> TimedOut:
        # A session's caller has no end to send, and nor has one whose two-way stream is being answered.
        is_open_ended = self._context.is_session or (self._context.wire is WireProtocol.GRPC and self._begun_at)
        if self._upload.is_awaited and not is_open_ended:
            return upload_stalled(self._upload.size)
        timeouts, limit = self._timeouts, self.next_limit()[1]
        if limit == "first_token_ms":
            cause = f"No first token came within first_token_ms ({timeouts.first_token_s * 1000:g} ms)."
            return Stalled("first_token_exceeded", cause)
        if limit == "idle_ms":
            who = "session" if self._context.is_session else "upstream"
            cause = f"The {who} was silent for longer than idle_ms ({timeouts.idle_s * 1000:g} ms)."
            return Stalled("idle_exceeded", cause)
        if limit == "stream_ms":
            cause = f"The stream went on for longer than stream_ms ({timeouts.stream_s * 1000:g} ms)."
            return TimedOut("stream_exceeded", cause)
        return DeadlineExceeded(missed="begin" if timeouts.until_first_token or self._context.is_session else "finish")

    def guard(self, reply: Reply) -> None:
        assert reply.stream is not None
        self._stream, reply.stream = reply.stream, self
        self._any_byte_is_progress = not reply.is_token_stream
        self._arm()
        reply.on_close(lambda _: self._disarm())

    async def read(self) -> bytes:
        if self._unread_since is not None:
            self._quiet_since += now() - max(self._unread_since, self._quiet_since)
            self._unread_since = None
        chunk = await self._stream.read()
        self._unread_since = now()
        if chunk and self._any_byte_is_progress:
            self.progress()
        return chunk

    def bypass(self, sink: Sink) -> None:
        def watched(chunk: bytes) -> bool:
            if is_taken := sink(chunk):
                self.progress()
            return is_taken

        # Only tokens bypass a decoder, and only after the first, so they matter here only for `idle_ms`.
        self._stream.bypass(watched if self._any_byte_is_progress or self._timeouts.idle_s < math.inf else sink)

    def abort(self, failure: Failure) -> None:
        self._stream.abort(failure)

    def progress(self) -> None:
        self._quiet_since = now()
        if self._begun_at is None:
            self._begun_at = self._quiet_since
            if self._timer is not None and self.due_at() < self._timer_at:
                self._disarm()
                self._arm()

    def _arm(self) -> None:
        self._timer_at = self.due_at()
        self._timer = Timer(self._timer_at, self._check) if self._timer_at < math.inf else None

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer = None
        if now() < self.due_at() - PRECISION_S:
            self._arm()
        else:
            self.abort(self.failure())


class _SessionWatchdog(_Watchdog):
    """Watches an open session, which has no deadline."""

    def next_limit(self) -> tuple[float, str]:
        timeouts, upload = self._timeouts, self._upload
        quiet_since = self._quiet_since if self._unread_since is None else now()
        if self._context.wire is WireProtocol.WEBSOCKET:
            silence = max(quiet_since, upload.last_grew_at) + timeouts.idle_s, "idle_ms"
        elif upload.last_grew_at > quiet_since:
            silence = upload.last_grew_at + timeouts.first_token_s, "first_token_ms"
        elif upload.complete:
            silence = max(quiet_since, upload.ended_at) + timeouts.idle_s, "idle_ms"
        else:  # between requests, Triton's stream owes nothing. This only says when to look again.
            silence = now() + max(min(timeouts.first_token_s, timeouts.idle_s), 2 * PRECISION_S), "idle_ms"
        return min((self._sent_at + timeouts.stream_s, "stream_ms"), silence)

    def progress(self) -> None:
        self._quiet_since = now()
        if self._timer_at > self._quiet_since + min(self._timeouts.first_token_s, self._timeouts.idle_s):
            self._disarm()
            self._arm()
