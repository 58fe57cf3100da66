"""One trip through a pipeline: its clock, its calls, and when it is over."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from gateway.core.clock import now
from gateway.core.outcome import UNANSWERED, Outcome
from gateway.core.trace import Trace

QUIET_S = 1.0
MAX_LISTED_CALLS = 256
_SERVERS_OWN_4XX = (408, 424, 429)  # too slow, broken, too busy


class Result(StrEnum):
    WHOLE = "whole"
    SHORTENED = "shortened"
    FAILED = "failed"


def result_of(trace: Trace) -> Result:
    if trace.outcome in UNANSWERED or trace.status >= 400 or trace.apologised:
        return Result.FAILED
    is_fresh_from_cache = trace.outcome is Outcome.CACHED and trace.error is None
    return Result.WHOLE if trace.outcome is Outcome.OK or is_fresh_from_cache else Result.SHORTENED


def service_of(trace: Trace) -> Result | None:
    """As `result_of`, but None if the caller left or made a bad request, for which nobody should be paged."""
    is_bad_request = trace.outcome is Outcome.OK and trace.status >= 400 and trace.status not in _SERVERS_OWN_4XX
    return None if is_bad_request or trace.outcome in (Outcome.CANCELLED, Outcome.REJECTED) else result_of(trace)


@dataclass(slots=True, eq=False)
class Run:
    pipeline: str
    id: str
    budget_s: float  # the pipeline's
    started_at: float
    started_unix: float
    deadline_at: float
    report: Callable[["Run"], None] | None  # None once it has been reported

    calls: list[Trace] = field(default_factory=list)
    call_count: int = 0
    elapsed_s: float = 0.0
    result: Result = Result.WHOLE
    reached_last_stage: bool = False
    _was_let_down: bool = False
    _in_flight: int = 0
    _timer: asyncio.Handle | None = None

    @property
    def on_time(self) -> bool:
        return self.started_at + self.elapsed_s <= self.deadline_at

    @property
    def missed(self) -> bool:
        """Whether it counts against the share that should be answered on time."""
        return self._was_let_down or not self.on_time

    def add(self, trace: Trace, *, is_last_stage: bool) -> None:
        trace.run_started_at = self.started_at
        if self.report is None:
            return
        self._in_flight += 1
        self.reached_last_stage |= is_last_stage
        if self._timer is not None:
            self._timer.cancel()
        if trace.ended_at is None:
            trace.on_finish.append(lambda: self._count(trace))
        else:
            self._count(trace)

    def _count(self, trace: Trace) -> None:
        self._in_flight -= 1
        if self.report is None:
            return
        self.call_count += 1
        if len(self.calls) < MAX_LISTED_CALLS:
            self.calls.append(trace)
        self.elapsed_s = max(self.elapsed_s, trace.started_at + trace.elapsed_s - self.started_at)
        self.result = max(self.result, result_of(trace), key=list(Result).index)
        self._was_let_down |= service_of(trace) is Result.FAILED
        if not self._in_flight:
            self._timer = asyncio.get_running_loop().call_at(self._over_at(observed=trace.observed), self.close)

    def _over_at(self, *, observed: bool) -> float:
        quiet_at = now() + QUIET_S
        # Observing exists to measure the runs that overrun, so there the deadline ends nothing early.
        if observed or now() >= self.deadline_at:
            return quiet_at if self.reached_last_stage else max(quiet_at, self.deadline_at)
        return min(quiet_at, self.deadline_at) if self.reached_last_stage else self.deadline_at

    def close(self) -> None:
        """Report it, once. Its clock stays, so that a late call stays late."""
        report, self.report = self.report, None
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if report is not None and self.call_count:
            report(self)
        self.calls = []
