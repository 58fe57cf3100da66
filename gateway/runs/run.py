"""A run's life cycle: which calls belong to it, when it is over, and when it is reported."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from gateway.core import UNANSWERED, Trace, now
from gateway.core.tenant import NOBODY, Tenant
from gateway.runs.clock import RunClock
from gateway.runs.critical_path import CriticalPath
from gateway.runs.result import Result, result_of, service_of
from gateway.runs.sharing import RunSharing, Told

QUIET_S = 1.0  # chosen: with no call for so long after its last stage, a run is over
MAX_LISTED_CALLS = 256  # a memory bound
FAIR_SHARE = 0.8  # of its budget. An outsider who allows a run less cannot make the pipeline miss its target.
_BUSY_S = 10.0  # chosen: the longest that an application is waited for past the deadline, unless its budget is large
_TELLING_S = 0.05  # chosen: for another gateway's last call to reach the store


class RunState(Enum):
    """A run goes from OPEN to SETTLED, through CLOSED if it is reported here."""

    OPEN = auto()
    CLOSED = auto()  # its line is in the log, at its deadline at the latest. Late calls still count in the metrics.
    SETTLED = auto()  # nothing more is counted. Its clock stays, so that a late call stays late.


class Reports(Protocol):
    def run_closed(self, run: "Run") -> None: ...

    def run_settled(self, run: "Run") -> None: ...


@dataclass(slots=True, eq=False)
class Run:
    pipeline: str
    id: str
    budget_s: float  # the pipeline's
    clock: RunClock
    sharing: RunSharing
    reports: Reports
    on_finished: Callable[["Run"], None]  # called when only its clock is needed any more
    state: RunState = RunState.OPEN
    tenant: Tenant = NOBODY  # that of its first call to have one of its own, or else its pipeline
    is_entered: bool = False  # it began at an entry route, of this gateway or another
    entry: Trace | None = None
    has_ended: bool = False  # its entry call, or else a last stage, has answered
    calls: list[Trace] = field(default_factory=list)
    call_count: int = 0
    answered: int = 0  # of its calls
    joining: int = 0  # calls that are waiting for the store
    elapsed_s: float = 0.0
    result: Result = Result.WHOLE
    reached_last_stage: bool = False
    path: CriticalPath = field(init=False)
    _last_stage: str | None = None
    _was_let_down: bool = False
    _is_superseded: bool = False
    _in_flight: int = 0
    _due_at: float | None = None  # when to look again whether it is over
    _timer: asyncio.TimerHandle | None = None
    _timer_at: float = math.inf

    def __post_init__(self) -> None:
        self.path = CriticalPath(self.clock.started_at)

    @property
    def progress(self) -> int:
        """How many of its calls are under way or have been answered."""
        return self._in_flight + self.answered

    @property
    def on_time(self) -> bool:
        return self.clock.started_at + self.elapsed_s <= self.clock.deadline_at

    @property
    def missed(self) -> bool:
        """Whether it counts against the share that should be answered on time."""
        is_hurried = self.is_entered and self.clock.had_s < FAIR_SHARE * self.budget_s
        return (self._was_let_down or not self.on_time) and not is_hurried

    @property
    def _is_idle(self) -> bool:
        """Whether it is this gateway's to report, and no call is keeping it open."""
        return self.sharing.is_ours and self.state is not RunState.SETTLED and not (self.entry or self._in_flight)

    def gap_before(self, trace: Trace, depth: int) -> float | None:
        """The application's own time before a call that has just joined, and that waits for `depth` others.

        None while another call is under way, or if an earlier one may have gone to another gateway.
        """
        if self._in_flight > 1 or self.state is RunState.SETTLED or not self.sharing.is_ours or self.call_count < depth:
            return None
        return max(self.clock.less_pauses(trace.context.started_at) - self.clock.started_at - self.elapsed_s, 0)

    def may_be_over(self, *, is_first_stage: bool) -> bool:
        """Guesses for a `correlate` id while the store is silent. Too much time does less harm than none."""
        if self.has_ended or self.clock.less_pauses(now()) >= self.clock.deadline_at:
            return True
        return is_first_stage and not (self._in_flight or self.is_entered)

    def set_clock(self, started_at: float, had_s: float) -> None:
        self.clock.set(started_at, had_s)
        self.path = CriticalPath(started_at)

    def hand_over(self, token: str) -> None:
        """Leaves the report to the gateway that saw the run first."""
        self.sharing.token, self.sharing.is_ours = token, False
        self._wake_at(None)
        calls, self.calls = self.calls, []
        for trace in calls:
            self._count(trace, is_last_stage=trace.context.stage == self._last_stage)

    def supersede(self) -> None:
        """Ends the run early because its id now names another, so no more calls will come."""
        if self._is_idle:
            self._is_superseded = True
            self._wake_at(now())

    def enter(self, trace: Trace, *, is_correlated: bool) -> None:
        """Ties the run to its entry call: it then lasts exactly as long."""
        self.entry, trace.run_started_at, trace.is_correlated = trace, self.clock.started_at, is_correlated
        self.tenant = trace.context.tenant

        def ended(trace: Trace) -> None:
            if (pauses := self.clock.pauses) is not None:  # the application may have held a stream back to check it
                trace.elapsed_s -= pauses.between(trace.context.started_at, trace.first_token_at or now())
            self._end(is_correlated=is_correlated)
            self._judge(trace)
            self._wake_at(now())

        trace.on_finish(ended)

    def add(self, trace: Trace, *, is_last_stage: bool, is_correlated: bool) -> None:
        trace.run_started_at, trace.is_correlated = self.clock.started_at, is_correlated
        self._in_flight += 1
        if self.tenant.source == "pipeline":
            self.tenant = trace.context.tenant
        if self.clock.pauses is not None and trace.context.check_of is None:
            self.clock.pauses.follow(trace)
        if is_last_stage and self.state is not RunState.SETTLED:
            self.reached_last_stage, self._last_stage = True, trace.context.stage
        if self.entry is None:
            self._wake_at(None)

        def ended(trace: Trace) -> None:
            self._in_flight -= 1
            self.answered += trace.outcome not in UNANSWERED and trace.context.check_of is None
            if is_last_stage and not self.is_entered:
                self._end(is_correlated=is_correlated)
            self._count(trace, is_last_stage=is_last_stage)
            if self._is_idle:
                self._wake_at(now() + QUIET_S if self.state is RunState.CLOSED else self._over_at(now(), trace))
            else:
                self._finish_if_unused()

        trace.on_finish(ended)

    def _finish_if_unused(self) -> None:
        has_nothing_to_report = self.state is RunState.SETTLED or not self.sharing.is_ours
        if has_nothing_to_report and not (self._in_flight or self.joining or self.entry or self.sharing.claim):
            self._stop_timer()
            self.on_finished(self)

    def _end(self, *, is_correlated: bool) -> None:
        if is_correlated and not self.has_ended:
            self.sharing.end()
        self.has_ended = True

    def _count(self, trace: Trace, *, is_last_stage: bool) -> None:
        if self.state is RunState.SETTLED:
            return
        if not self.sharing.is_ours:
            self.sharing.tell(trace, self.clock, is_last_stage=is_last_stage)
            return
        self.call_count += 1
        is_check = trace.context.check_of is not None
        if len(self.calls) < MAX_LISTED_CALLS // (2 if is_check else 1):  # the call that they check ends after them
            self.calls.append(trace)
        self._charge(trace, is_last_under_way=not self._in_flight)
        if not is_check:
            self._judge(trace)

    def _charge(self, trace: Trace, *, is_last_under_way: bool) -> None:
        ended_at = (began_at := self.clock.less_pauses(trace.context.started_at)) + trace.run_s
        self.path.add(trace.context.stage, began_at, ended_at, is_last_under_way=is_last_under_way)
        self.elapsed_s = max(self.elapsed_s, ended_at - self.clock.started_at)

    def _judge(self, trace: Trace) -> None:
        if (result := result_of(trace)) is not Result.WHOLE:
            self.result = max(self.result, result, key=list(Result).index)
            self._was_let_down |= service_of(trace) == Result.FAILED

    def _over_at(self, answered_at: float, last_call: Trace) -> float:
        quiet_at, deadline_at = answered_at + QUIET_S, self.clock.deadline_at + self.clock.paused_s
        # Observing exists to measure the runs that overrun, so there the deadline ends nothing early.
        if last_call.context.observed or answered_at >= deadline_at:
            return quiet_at if self.reached_last_stage else max(quiet_at, deadline_at)
        return min(quiet_at, deadline_at) if self.reached_last_stage else deadline_at

    def _wake_at(self, at: float | None) -> None:
        """A timer that is set too early is left to fire, and is moved only then, not for every call."""
        self._due_at = None if at is None else at + (0 if self.sharing.store is None else _TELLING_S)
        if self._due_at is not None and self._due_at < self._timer_at:
            self._start_timer(self._due_at)

    def _start_timer(self, at: float) -> None:
        self._stop_timer()
        self._timer, self._timer_at = asyncio.get_running_loop().call_at(at, self._woken), at

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _woken(self) -> None:
        fired_at = self._timer_at
        self._stop_timer()
        if self._due_at is not None and self._due_at > fired_at:
            self._start_timer(self._due_at)
        elif self._due_at is not None:
            self._due_at = None
            self.sharing.collect(self.clock, self._review)

    def collect(self) -> None:
        """Asks for the calls that other gateways have had."""
        if self.sharing.is_ours and self.state is not RunState.SETTLED:
            self.sharing.collect(self.clock, self._take_in)

    def _take_in(self, told: Told) -> None:
        for trace, is_last_stage in told:
            self.reached_last_stage |= is_last_stage
            self.has_ended |= is_last_stage and not self.is_entered
            self._count(trace, is_last_stage=is_last_stage)
        if told and len(self.calls) == self.call_count:  # they fall between its own, which have been counted
            self.path, self.elapsed_s = CriticalPath(self.clock.started_at), 0
            for trace in self.calls:
                self._charge(trace, is_last_under_way=trace is self.calls[-1])

    def _review(self, told: Told) -> None:
        self._take_in(told)
        if self.entry is not None or self._is_superseded:
            self.settle()
            return
        if not self._is_idle or self._due_at is not None:
            return  # it has gone on while the store was asked
        clock = self.clock
        answered_at = clock.started_at + self.elapsed_s + clock.paused_s
        # An application that stopped early looks like one that is busy, until it makes its next, late call.
        gives_up_at = max(clock.deadline_at + clock.paused_s, answered_at) + max(_BUSY_S, 3 * self.budget_s)
        if clock.last_active_at > now():  # another gateway is streaming for it
            self._wake_at(now() + QUIET_S)
        elif told and (over_at := self._over_at(answered_at, told[-1][0])) > now():
            self._wake_at(over_at)
        elif self.reached_last_stage or self.result is Result.FAILED or now() >= gives_up_at - QUIET_S:
            self.settle()
        else:
            self._close()
            self._wake_at(gives_up_at)

    def _close(self) -> None:
        if self.state is RunState.OPEN and self.sharing.is_ours and (self.call_count or self.entry):
            self.state = RunState.CLOSED
            self.reports.run_closed(self)

    def settle(self) -> None:
        """Reports the run, once, and stops counting its calls."""
        if self.entry is not None and self.entry.ended_at is not None:
            self.elapsed_s = self.entry.elapsed_s
            self.path.end_at(self.clock.started_at + self.elapsed_s)
        self._close()
        self._wake_at(None)
        was_closed, self.state = self.state is RunState.CLOSED, RunState.SETTLED
        if was_closed:
            self.reports.run_settled(self)
        self.calls, self.entry = [], None
        self._finish_if_unused()
