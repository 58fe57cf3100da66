"""One trip through a pipeline: its clock, its calls, and when it is over."""

import asyncio
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from gateway.core.clock import now
from gateway.core.outcome import UNANSWERED, Outcome
from gateway.core.trace import Trace
from gateway.store.critical_path import CriticalPath

QUIET_S = 1.0
MAX_LISTED_CALLS = 256
REFUSED = "refused"

_BUSY_S = 10.0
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


def service_of(trace: Trace) -> str | None:
    """As `result_of`, but without blame for what the caller did: None if it left, and `refused` for a bad request."""
    if trace.outcome in (Outcome.CANCELLED, Outcome.REJECTED):
        return None
    is_refused = trace.outcome is Outcome.OK and trace.status >= 400 and trace.status not in _SERVERS_OWN_4XX
    return REFUSED if is_refused else result_of(trace).value


class Reports(Protocol):
    def run_closed(self, run: "Run") -> None:
        """At its deadline at the latest."""

    def run_settled(self, run: "Run") -> None:
        """With the calls that came after that too."""


@dataclass(slots=True, eq=False)
class Run:
    pipeline: str
    id: str
    budget_s: float  # the pipeline's
    started_at: float
    started_unix: float
    deadline_at: float
    reports: Reports | None  # None once it is settled

    calls: list[Trace] = field(default_factory=list)
    call_count: int = 0
    elapsed_s: float = 0.0
    result: Result = Result.WHOLE
    reached_last_stage: bool = False
    path: CriticalPath = field(init=False)
    _was_let_down: bool = False
    _is_closed: bool = False
    _in_flight: int = 0
    _answered: int = 0
    _timer: asyncio.Handle | None = None

    def __post_init__(self) -> None:
        self.path = CriticalPath(self.started_at)

    @property
    def on_time(self) -> bool:
        return self.started_at + self.elapsed_s <= self.deadline_at

    @property
    def missed(self) -> bool:
        """Whether it counts against the share that should be answered on time."""
        return self._was_let_down or not self.on_time

    def add(self, trace: Trace, *, is_last_stage: bool) -> None:
        trace.run_started_at, trace.progress = self.started_at, self._in_flight + self._answered
        if self.reports is None:
            return
        self._in_flight += 1
        self.reached_last_stage |= is_last_stage
        self._wake_at(None)
        if trace.ended_at is None:
            trace.on_finish.append(lambda: self._count(trace))
        else:
            self._count(trace)

    def _count(self, trace: Trace) -> None:
        self._in_flight -= 1
        self._answered += trace.outcome not in UNANSWERED
        if self.reports is None:
            return
        self.call_count += 1
        if len(self.calls) < MAX_LISTED_CALLS:
            self.calls.append(trace)
        ended_at = trace.started_at + trace.elapsed_s
        self.path.add(trace.stage, trace.started_at, ended_at, is_last_under_way=not self._in_flight)
        self.elapsed_s = max(self.elapsed_s, ended_at - self.started_at)
        self.result = max(self.result, result_of(trace), key=list(Result).index)
        self._was_let_down |= service_of(trace) == Result.FAILED
        if not self._in_flight:
            self._wake_at(now() + QUIET_S if self._is_closed else self._over_at(observed=trace.observed))

    def _over_at(self, *, observed: bool) -> float:
        quiet_at = now() + QUIET_S
        # Observing exists to measure the runs that overrun, so there the deadline ends nothing early.
        if observed or now() >= self.deadline_at:
            return quiet_at if self.reached_last_stage else max(quiet_at, self.deadline_at)
        return min(quiet_at, self.deadline_at) if self.reached_last_stage else self.deadline_at

    def _wake_at(self, at: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if at is None else asyncio.get_running_loop().call_at(at, self._review)

    def _review(self) -> None:
        # An application that stopped early looks like one that is busy, until it makes its next, late call.
        gives_up_at = max(self.deadline_at, self.started_at + self.elapsed_s) + max(_BUSY_S, 3 * self.budget_s)
        if self.reached_last_stage or self.result is Result.FAILED or now() >= gives_up_at - QUIET_S:
            self.settle()
        else:
            self._close()
            self._wake_at(gives_up_at)

    def _close(self) -> None:
        if self.reports is not None and self.call_count and not self._is_closed:
            self._is_closed = True
            self.reports.run_closed(self)

    def settle(self) -> None:
        """Report it, once. Its clock stays, so that a late call stays late."""
        self._close()
        self._wake_at(None)
        reports, self.reports = self.reports, None
        if reports is not None and self.call_count:
            reports.run_settled(self)
        self.calls = []
