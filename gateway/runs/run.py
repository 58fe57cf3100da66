"""One trip through a pipeline: its clock, its calls, and when it is over."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from gateway.core.clock import now
from gateway.core.outcome import UNANSWERED
from gateway.core.trace import Trace
from gateway.runs.critical_path import CriticalPath
from gateway.runs.pauses import Pauses
from gateway.runs.result import Result, result_of, service_of

QUIET_S = 1.0
MAX_LISTED_CALLS = 256
ELSEWHERE = "elsewhere"  # the decision that marks a call which another gateway has told of

FAIR_SHARE = 0.8  # of its budget. An outsider who allows a run less cannot make the pipeline miss its target.

_BUSY_S = 10.0
_TELLING_S = 0.05  # for another gateway's last call to reach the store


class Reports(Protocol):
    def run_closed(self, run: "Run") -> None:
        """At its deadline at the latest."""

    def run_settled(self, run: "Run") -> None:
        """With the calls that came after that too."""


class Others(Protocol):
    """The gateways that may get some of its calls."""

    def tell(self, run: "Run", trace: Trace, *, is_last_stage: bool) -> None: ...

    def collect(self, run: "Run", then: Callable[[list[tuple[Trace, bool]]], None]) -> None: ...

    def end(self, run: "Run") -> None: ...


@dataclass(slots=True, eq=False)
class Run:
    pipeline: str
    id: str
    budget_s: float  # the pipeline's
    started_at: float
    started_unix: float
    deadline_at: float  # if its clock never pauses
    reports: Reports | None  # None once it is settled
    others: Others | None = None
    token: str = ""  # tells apart the runs of one id, in the store

    is_ours: bool = True  # this gateway reports it
    is_agreed: bool = False  # with the store
    claim: asyncio.Future[Any] | None = None  # while the store is being asked
    is_entered: bool = False  # it began at an entry route, of this gateway or another
    entry: Trace | None = None
    margin_s: float = 0.0  # its stages end this much sooner, for the application to answer in time
    has_ended: bool = False  # its entry call, or else a last stage, has answered
    calls: list[Trace] = field(default_factory=list)
    call_count: int = 0
    elapsed_s: float = 0.0
    result: Result = Result.WHOLE
    reached_last_stage: bool = False
    pauses: Pauses | None = None  # only in a pipeline that has `until: first_token`
    path: CriticalPath = field(init=False)
    _last_stage: str | None = None
    _was_let_down: bool = False
    _is_closed: bool = False
    _is_superseded: bool = False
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
        is_hurried = self.is_entered and self.deadline_at - self.started_at < FAIR_SHARE * self.budget_s
        return (self._was_let_down or not self.on_time) and not is_hurried

    def on_its_clock(self, at: float) -> float:
        """That moment, less the pauses before it."""
        return at if self.pauses is None else at - self.pauses.between(self.started_at, at)

    @property
    def last_active_at(self) -> float:
        """From when its clock is remembered."""
        return self.started_at if self.pauses is None else max(self.started_at, self.pauses.last_end)

    def may_be_over(self, *, is_first_stage: bool) -> bool:
        """For a `correlate` id, while the store cannot say. Too much time does less harm than none."""
        if self.has_ended or self.on_its_clock(now()) >= self.deadline_at:
            return True
        return is_first_stage and not (self._in_flight or self.is_entered)

    def set_clock(self, started_at: float, had_s: float) -> None:
        self.started_unix += started_at - self.started_at
        self.started_at, self.deadline_at, self.path = started_at, started_at + had_s, CriticalPath(started_at)

    def hand_over(self, token: str) -> None:
        """To the gateway that saw it first."""
        self.token, self.is_ours = token, False
        self._wake_at(None)
        calls, self.calls = self.calls, []
        for trace in calls if self.others else ():
            self._count(trace, is_last_stage=trace.stage == self._last_stage)

    def supersede(self) -> None:
        """Its id now names another run, so no more calls will come."""
        if self.is_ours and self.reports is not None and self.entry is None and not self._in_flight:
            self._is_superseded = True
            self._wake_at(now())

    def enter(self, trace: Trace, *, is_correlated: bool) -> None:
        """It then lasts exactly as long as this call."""
        self.entry, trace.run_started_at, trace.is_correlated = trace, self.started_at, is_correlated

        def ended() -> None:
            if self.pauses is not None:  # the application may have held a stream back until it was checked
                trace.uncharged_s = self.pauses.between(trace.started_at, trace.first_token_at or now())
            self._end(is_correlated=is_correlated)
            self._judge(trace)
            self._wake_at(now())

        trace.on_finish.append(ended)

    def add(self, trace: Trace, *, is_last_stage: bool, is_correlated: bool) -> None:
        trace.run_started_at, trace.progress = self.started_at, self._in_flight + self._answered
        trace.is_correlated = is_correlated
        self._in_flight += 1
        if self.pauses is not None:
            self.pauses.follow(trace)
        if is_last_stage and self.reports is not None:
            self.reached_last_stage, self._last_stage = True, trace.stage
        if self.entry is None:
            self._wake_at(None)

        def ended() -> None:
            self._in_flight -= 1
            self._answered += trace.outcome not in UNANSWERED
            if is_last_stage and not self.is_entered:
                self._end(is_correlated=is_correlated)
            self._count(trace, is_last_stage=is_last_stage)
            if self.is_ours and self.reports is not None and self.entry is None and not self._in_flight:
                self._wake_at(now() + QUIET_S if self._is_closed else self._over_at(now(), observed=trace.observed))

        ended() if trace.ended_at is not None else trace.on_finish.append(ended)

    def _end(self, *, is_correlated: bool) -> None:
        if is_correlated and self.others is not None and not self.has_ended:
            self.others.end(self)
        self.has_ended = True

    def _count(self, trace: Trace, *, is_last_stage: bool) -> None:
        if self.reports is None:
            return
        if not self.is_ours:
            if self.others is not None:
                self.others.tell(self, trace, is_last_stage=is_last_stage)
            return
        self.call_count += 1
        if len(self.calls) < MAX_LISTED_CALLS:
            self.calls.append(trace)
        self._charge(trace, is_last_under_way=not self._in_flight)
        self._judge(trace)

    def _charge(self, trace: Trace, *, is_last_under_way: bool) -> None:
        ended_at = (began_at := self.on_its_clock(trace.started_at)) + trace.elapsed_s
        self.path.add(trace.stage, began_at, ended_at, is_last_under_way=is_last_under_way)
        self.elapsed_s = max(self.elapsed_s, ended_at - self.started_at)

    def _judge(self, trace: Trace) -> None:
        if (result := result_of(trace)) is not Result.WHOLE:
            self.result = max(self.result, result, key=list(Result).index)
            self._was_let_down |= service_of(trace) == Result.FAILED

    def _over_at(self, answered_at: float, *, observed: bool) -> float:
        quiet_at, deadline_at = answered_at + QUIET_S, self.deadline_at + self.paused_s
        # Observing exists to measure the runs that overrun, so there the deadline ends nothing early.
        if observed or answered_at >= deadline_at:
            return quiet_at if self.reached_last_stage else max(quiet_at, deadline_at)
        return min(quiet_at, deadline_at) if self.reached_last_stage else deadline_at

    @property
    def paused_s(self) -> float:
        return 0 if self.pauses is None else self.pauses.between(self.started_at, now())

    def _wake_at(self, at: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        wait_s = 0 if self.others is None else _TELLING_S
        self._timer = None if at is None else asyncio.get_running_loop().call_at(at + wait_s, self._woken)

    def _woken(self) -> None:
        self._timer = None
        self._review([]) if self.others is None else self.others.collect(self, self._review)

    def collect(self) -> None:
        if self.others is not None and self.is_ours and self.reports is not None:
            self.others.collect(self, self._take_in)

    def _take_in(self, told: list[tuple[Trace, bool]]) -> None:
        for trace, is_last_stage in told:
            self.reached_last_stage |= is_last_stage
            self.has_ended |= is_last_stage and not self.is_entered
            self._count(trace, is_last_stage=is_last_stage)
        if told and len(self.calls) == self.call_count:  # they fall between its own, which have been counted
            self.path, self.elapsed_s = CriticalPath(self.started_at), 0
            for trace in self.calls:
                self._charge(trace, is_last_under_way=trace is self.calls[-1])

    def _review(self, told: list[tuple[Trace, bool]]) -> None:
        self._take_in(told)
        if self.entry is not None or self._is_superseded:
            self.settle()
            return
        if self._in_flight or self._timer is not None or self.reports is None or not self.is_ours:
            return  # it has gone on while the store was asked
        answered_at = self.started_at + self.elapsed_s + self.paused_s
        # An application that stopped early looks like one that is busy, until it makes its next, late call.
        gives_up_at = max(self.deadline_at + self.paused_s, answered_at) + max(_BUSY_S, 3 * self.budget_s)
        if self.last_active_at > now():  # another gateway is streaming for it
            self._wake_at(now() + QUIET_S)
        elif told and (over_at := self._over_at(answered_at, observed=told[-1][0].observed)) > now():
            self._wake_at(over_at)
        elif self.reached_last_stage or self.result is Result.FAILED or now() >= gives_up_at - QUIET_S:
            self.settle()
        else:
            self._close()
            self._wake_at(gives_up_at)

    def _close(self) -> None:
        if self.reports is not None and (self.call_count or self.entry) and not self._is_closed:
            self._is_closed = True
            self.reports.run_closed(self)

    def settle(self) -> None:
        """Report it, once. Its clock stays, so that a late call stays late."""
        if self.entry is not None and self.entry.ended_at is not None:
            self.elapsed_s = self.entry.elapsed_s
            self.path.end_at(self.started_at + self.elapsed_s)
        if self.is_ours:
            self._close()
        self._wake_at(None)
        reports, self.reports = self.reports, None
        if reports is not None and self._is_closed:
            reports.run_settled(self)
        self.calls, self.entry = [], None
